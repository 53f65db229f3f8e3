"""The size ramp of a recorded node: smaller, contiguous versions of it on zeros."""

from math import ceil

from msgspec.structs import replace

from ttsconform.fixtures.native.ggml.graph import GgmlGraph, extract_subgraph, summarize_graph
from ttsconform.fixtures.native.ggml.tensor import Dimensions, Tensor, compute_packed_strides
from ttsconform.fixtures.ops.graph import Graph
from ttsconform.suites.cases.ramp_steps import SAFE_FLOPS
from ttsconform.suites.cases.workload import estimate_work

RAMPED_OPS = ("MUL_MAT", "CONV_TRANSPOSE_1D")

type Shapes = tuple[Dimensions, Dimensions, Dimensions]  # of the weight, the input and the output


def list_size_ramps(graph: GgmlGraph) -> list[list[Graph]]:
    """Return a ramp for each distinct heavy node of `graph`. Its last step has the node's own layout."""
    ramps: dict[object, list[Graph]] = {}
    for index in graph.computing_indices:
        node = graph.tensors[index]
        if node.op in RAMPED_OPS:
            tensors, _ = extract_subgraph(graph.tensors, [index])
            full_size = summarize_graph(GgmlGraph(tuple(tensors), (len(tensors) - 1,)))
            if full_size.nodes[0].native not in ramps:
                weight, x = (graph.tensors[source] for source in node.sources)
                ramps[full_size.nodes[0].native] = _list_steps(weight, x, node, full_size)
    return list(ramps.values())


def _list_steps(weight: Tensor, x: Tensor, node: Tensor, full_size: Graph) -> list[Graph]:
    steps = [full_size]
    shapes = (weight.shape, x.shape, node.shape)
    while estimate_work(steps[0]) > SAFE_FLOPS:
        smaller = _halve_product(shapes) if node.op == "MUL_MAT" else _halve_convolution(shapes, node)
        if smaller == shapes:
            break
        shapes = smaller
        inputs = (_resize_tensor(weight, shapes[0]), _resize_tensor(x, shapes[1]))
        strides = compute_packed_strides(node.type, shapes[2])
        output = replace(node, shape=shapes[2], strides=strides, sources=(0, 1))
        steps.insert(0, summarize_graph(GgmlGraph((*inputs, output), (2,))))
    return steps


def _resize_tensor(tensor: Tensor, shape: Dimensions) -> Tensor:
    strides = compute_packed_strides(tensor.type, shape)
    return Tensor(tensor.name, tensor.type, shape, strides, is_weight=tensor.is_weight)


def _halve_product(shapes: Shapes) -> Shapes:
    """Halve the larger row count of the two matrices."""
    weight, x, _ = shapes
    if x[1] >= weight[1]:
        x = (x[0], ceil(x[1] / 2), x[2], x[3])
    else:
        weight = (weight[0], ceil(weight[1] / 2), weight[2], weight[3])
    return weight, x, (weight[1], x[1], x[2], x[3])


def _halve_convolution(shapes: Shapes, node: Tensor) -> Shapes:
    """Halve the length, or else both channel counts."""
    (tap_count, output_count, input_count, _), (length, *_), _ = shapes
    if length > 1:
        length = ceil(length / 2)
    else:
        output_count = ceil(output_count / 2)
        input_count = ceil(input_count / 2)
    output_length = (length - 1) * node.integer_parameters[0] + tap_count
    weight = (tap_count, output_count, input_count, 1)
    return weight, (length, input_count, 1, 1), (output_length, output_count, 1, 1)
