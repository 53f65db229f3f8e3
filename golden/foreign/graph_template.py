"""Builds a graph template from op cases alone.

A foreign model cannot be run at other lengths, so each op grows independently of the others.
"""

from collections.abc import Sequence
from itertools import count
from math import ceil

from msgspec.structs import replace

from ttsconform.fixtures.models.reference import list_doublings
from ttsconform.fixtures.ops.graph import Graph
from ttsconform.fixtures.ops.resizing import get_input_length, get_input_shapes, reshape_inputs
from ttsconform.fixtures.ops.schemas import Shape
from ttsconform.golden.format import GraphTemplate
from ttsconform.golden.size_limits import is_within_limits

LENGTH_UNIT = "eighths of the recorded length"
UNITS_PER_RECORDED_LENGTH = 8
MAX_LENGTH_UNITS = 256


def build_template_from_ops(stage: str, op_graphs: Sequence[Graph]) -> GraphTemplate:
    """Combine one-node graphs into a template, with every doubling length that is within the size limits."""
    signal_lengths = {
        graph.specs[name].shape[-1]
        for graph in op_graphs
        if graph.nodes[0].schema.is_convolution
        for name in (graph.nodes[0].inputs[0], *graph.outputs)
    }
    growth: dict[str, Shape] = {}
    shortest_graphs = []
    for graph in op_graphs:
        growth_by_role = _compute_growth(graph, signal_lengths)
        shortest_graphs.append(_build_shortest_graph(graph, growth_by_role))
        growth |= {graph.nodes[0].roles[role]: steps for role, steps in growth_by_role.items()}
    combined_graph = Graph(
        inputs={name: spec for graph in shortest_graphs for name, spec in graph.inputs.items()},
        weights={name: spec for graph in shortest_graphs for name, spec in graph.weights.items()},
        nodes=tuple(graph.nodes[0] for graph in shortest_graphs),
        outputs=tuple(name for graph in shortest_graphs for name in graph.outputs),
    )
    candidate_lengths = list_doublings(1, MAX_LENGTH_UNITS) if growth else ()
    template = GraphTemplate(stage, LENGTH_UNIT, candidate_lengths, combined_graph, growth)
    lengths = tuple(length for length in candidate_lengths if is_within_limits(template.build_graph(length)))
    return replace(template, lengths=lengths)


def _compute_growth(graph: Graph, signal_lengths: set[int]) -> dict[str, Shape]:
    """Return what one unit adds to each input, by role. A length of 1 is a decoding step, and is fixed."""
    (node,) = graph.nodes
    shapes = get_input_shapes(graph)
    length_axis = node.schema.length_axis
    if length_axis == -1 and not node.schema.is_convolution:
        # An element-wise op has no time axis of its own: infer it from the lengths of the convolutions.
        is_signal = get_input_length(graph) in signal_lengths and len(set(shapes.values())) == 1
        length_axis = -1 if is_signal else -2
    growth_by_role = {}
    for role, shape in shapes.items():
        axis = max(length_axis, -len(shape))
        if node.roles[role] in graph.inputs and shape[axis] > 1:
            steps = [0] * len(shape)
            steps[axis] = ceil(shape[axis] / UNITS_PER_RECORDED_LENGTH)
            growth_by_role[role] = tuple(steps)
    return growth_by_role


def _build_shortest_graph(graph: Graph, growth_by_role: dict[str, Shape]) -> Graph:
    """Return `graph` at one unit of length, extended as far as an unpadded kernel requires."""
    shapes = get_input_shapes(graph)

    def resize_graph(extra_length: int) -> Graph:
        new_shapes = {}
        for role, steps in growth_by_role.items():
            axes = zip(shapes[role], steps, strict=True)
            new_shapes[role] = tuple(step + extra_length if step else size for size, step in axes)
        return reshape_inputs(graph, new_shapes)

    return next(filter(_has_valid_shapes, map(resize_graph, count())))


def _has_valid_shapes(graph: Graph) -> bool:
    try:
        return bool(graph.specs)
    except ValueError:
        return False
