"""The limits on a graph's tensor sizes and memory, and an estimate of its peak memory."""

from math import prod

from ttsconform.fixtures.ops.graph import Graph, Node

MAX_TENSOR_ELEMENTS = 2**31 - 1  # the range of a kernel's 32-bit index
MAX_GRAPH_BYTES = 12 * 2**30

_F32_BYTES = 4


def is_within_limits(graph: Graph) -> bool:
    """Return whether `graph` satisfies MAX_TENSOR_ELEMENTS and MAX_GRAPH_BYTES."""
    max_element_count = max(prod(spec.shape) for spec in graph.specs.values())
    return max_element_count <= MAX_TENSOR_ELEMENTS and estimate_peak_bytes(graph) <= MAX_GRAPH_BYTES


def estimate_peak_bytes(graph: Graph) -> int:
    """Return the peak memory of an unoptimized f32 run: inputs, weights, live activations and scratch."""
    tensor_bytes = {name: _F32_BYTES * prod(spec.shape) for name, spec in graph.specs.items()}
    last_use_indices = {name: index for index, node in enumerate(graph.nodes) for name in node.inputs}
    persistent_names = graph.leaves.keys() | set(graph.outputs)
    live_bytes = sum(tensor_bytes[name] for name in graph.leaves)
    peak_bytes = live_bytes
    for index, node in enumerate(graph.nodes):
        live_bytes += sum(tensor_bytes[name] for name in node.outputs)
        peak_bytes = max(peak_bytes, live_bytes + _F32_BYTES * _count_scratch_elements(graph, node))
        for name in set(node.inputs) - persistent_names:
            if last_use_indices[name] == index:
                live_bytes -= tensor_bytes[name]
    return peak_bytes


def _count_scratch_elements(graph: Graph, node: Node) -> int:
    """Return the size of a temporary that attributes can make far larger than any of the node's tensors."""
    schema = node.schema
    attrs = node.attrs
    input_shape = graph.specs[node.inputs[0]].shape
    if schema.is_upsampling:  # the output before trimming
        output_shape = graph.specs[node.output].shape
        return int(prod(output_shape[:-1]) * (output_shape[-1] + attrs["trim_left"] + attrs["trim_right"]))
    if schema.is_convolution:  # the padded input
        return int(prod(input_shape[:-1]) * (input_shape[-1] + attrs["pad_left"] + attrs["pad_right"]))
    if schema.is_attention:  # the scores
        key_count = graph.specs[node.roles["k"]].shape[0]
        return int(prod(input_shape) // attrs["head_dim"] * key_count)
    return 0
