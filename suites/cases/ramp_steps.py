"""The steps of the size ramp: the smaller versions of an op that are run before its full size."""

from math import ceil

from ttsconform.fixtures.ops.graph import Graph, Node
from ttsconform.fixtures.ops.resizing import (
    get_axis_step,
    get_input_length,
    get_input_shapes,
    resize_channels,
    resize_length,
)
from ttsconform.fixtures.ops.schemas import Axis
from ttsconform.suites.cases.workload import estimate_work

# Work that the slowest known kernels finish in a fraction of a second.
SAFE_FLOPS = 1e5
SAFE_SCAN_WORK = 1e10  # FLOPs times length: the work of a kernel that scans its whole input for each output


def has_size_ramp(node: Node) -> bool:
    """Return whether `node` is run at increasing sizes before its full size is submitted."""
    return node.schema.is_matrix_product


def list_ramp_steps(graph: Graph) -> list[Graph]:
    """Return graphs of increasing work, from a safe size up to the single-node `graph` itself."""
    steps = [graph]
    while has_size_ramp(graph.nodes[0]) and not _is_safe_size(steps[0]):
        smaller = _halve_graph(steps[0])
        if smaller is None:
            break
        steps.insert(0, smaller)
    return steps


def _is_safe_size(graph: Graph) -> bool:
    flops = estimate_work(graph)
    return flops <= SAFE_FLOPS and flops * get_input_length(graph) <= SAFE_SCAN_WORK


def _get_min_length(graph: Graph) -> int:
    (node,) = graph.nodes
    rule = node.schema.min_length_rule
    if rule is None:
        return 1
    return max(1, rule(node.attrs, get_input_shapes(graph)["weight"]))


def _halve_graph(graph: Graph) -> Graph | None:
    """Halve the length, or else both channel counts. Return None if neither reduces the work."""
    length = get_input_length(graph)
    if length // 2 >= _get_min_length(graph):
        return resize_length(graph, ceil(length / 2))
    (node,) = graph.nodes
    channel_axis = node.schema.channel_axis
    block_size = get_axis_step(graph, Axis.INPUT_CHANNELS)
    block_count = graph.specs[node.inputs[0]].shape[channel_axis] // block_size
    smaller = resize_channels(
        graph,
        input_channels=max(block_count // 2, 1) * block_size,
        output_channels=max(graph.specs[node.output].shape[channel_axis] // 2, 1),
    )
    return smaller if estimate_work(smaller) < estimate_work(graph) else None
