"""Rewrites a stage as engines do, and checks that each form has the recorded graph's outputs."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
from msgspec.structs import replace

from ttsconform.fixtures.ops.graph import Graph, Node, Spec
from ttsconform.fixtures.ops.sources import create_given_source, load_values
from ttsconform.suites.cases.tiers import Tier
from ttsconform.suites.cases.workload import Workload
from ttsconform.suites.checks.expected_values import get_exact_outputs
from ttsconform.suites.execution.scenario_session import ScenarioCase, ScenarioSession
from ttsconform.suites.scenarios.recorded_stage import RecordedStage

type Rewrite = Callable[[Workload], Workload]


def generate_cases(stage: RecordedStage, tier: Tier) -> Iterator[ScenarioCase]:
    """Yield `packed` and `unfused`, and for a vocoder `views` and `views-kept`."""
    if stage.is_decoder or tier.select_value(False, True, True):
        yield _create_case(stage, "packed", [pack_projections])
        yield _create_case(stage, "unfused", [split_swiglu])
    if stage.is_vocoder:
        yield _create_case(stage, "views", [insert_views])
        yield _create_case(stage, "views-kept", [insert_views, pack_projections], mode="views")


def split_swiglu(workload: Workload) -> Workload:
    """Replace each SwiGLU by a SiLU and a multiplication."""
    nodes = []
    for node in workload.graph.nodes:
        if node.op == "swiglu":
            gate, up = node.inputs
            silu_node = Node("silu", (gate,), f"{node.output}.silu")
            nodes += [silu_node, Node("mul", (silu_node.output, up), node.output)]
        else:
            nodes.append(node)
    return _replace_nodes(workload, nodes, "with SwiGLU as two ops")


def pack_projections(workload: Workload) -> Workload:
    """Merge the projections of one input, such as Q, K and V, into one product, and slice its columns."""
    graph = workload.graph
    projections_by_input = defaultdict(list)
    for node in graph.nodes:
        if node.op == "linear" and "bias" not in node.roles:
            projections_by_input[node.inputs[0]].append(node)

    weights = dict(graph.weights)
    sources = dict(workload.explicit_sources)
    replacements: dict[str, list[Node]] = {}
    for projections in projections_by_input.values():
        if len(projections) < 2:
            continue
        weight_names = [node.roles["weight"] for node in projections]
        packed_weight = np.concatenate([load_values(sources[name], weights[name]) for name in weight_names])
        packed_weight_name = f"{projections[0].output}.packed.weight"
        weights[packed_weight_name] = Spec(packed_weight.shape)
        sources[packed_weight_name] = create_given_source(packed_weight)
        replacements.update({node.output: [] for node in projections})
        replacements[projections[0].output] = _build_packed_nodes(graph, projections, packed_weight_name)

    nodes = [new_node for node in graph.nodes for new_node in replacements.get(node.output, [node])]
    used_weights = {name: weights[name] for node in nodes for name in node.inputs if name in weights}
    packed_graph = Graph(graph.inputs, used_weights, tuple(nodes), graph.outputs)
    return Workload(packed_graph, sources, label="with Q, K and V, and gate and up, each from one product")


def insert_views(workload: Workload) -> Workload:
    """Make the first node of each op read a view at an offset, and the second a transposed one."""
    graph = workload.graph
    nodes = []
    occurrence_counts: Counter[tuple[str, bool]] = Counter()
    for node in graph.nodes:
        is_grouped = node.attrs.get("groups", 1) > 1
        occurrence_counts[node.op, is_grouped] += 1
        occurrence = occurrence_counts[node.op, is_grouped]
        input_name = node.inputs[0]
        is_intermediate_matrix = input_name not in graph.leaves and len(graph.specs[input_name].shape) == 2
        if occurrence <= 2 and is_intermediate_matrix:
            view_name = f"{node.output}.view"
            build_view = _build_offset_view if occurrence == 1 else _build_transposed_view
            nodes += build_view(input_name, view_name)
            node = replace(node, inputs=(view_name, *node.inputs[1:]))
        nodes.append(node)
    return _replace_nodes(workload, nodes, "with inputs that are offset and transposed views")


def _create_case(
    stage: RecordedStage, scenario_name: str, rewrites: Sequence[Rewrite], mode: str = ""
) -> ScenarioCase:
    def build_workloads() -> list[Workload]:
        return [rewrite(stage.recorded_workload) for rewrite in rewrites]

    script = partial(_check_against_recorded, stage.recorded_workload)
    return stage.create_stage_case(scenario_name, build_workloads, script, mode=mode)


def _check_against_recorded(
    recorded_workload: Workload, session: ScenarioSession, workloads: Sequence[Workload]
) -> None:
    for workload in workloads:
        # The error bound comes from the rewritten graph's own nodes; the exact outputs are the recorded.
        workload.load_exact_outputs = partial(get_exact_outputs, recorded_workload)
        session.check_outputs(session.load_and_run(workload), workload.label)


def _replace_nodes(workload: Workload, nodes: Sequence[Node], label: str) -> Workload:
    return Workload(replace(workload.graph, nodes=tuple(nodes)), workload.explicit_sources, label=label)


def _build_packed_nodes(graph: Graph, projections: Sequence[Node], weight_name: str) -> list[Node]:
    """Build one product with the packed weight, and the nodes that slice each projection out of it."""
    product_name = f"{projections[0].output}.packed"
    columns_name = f"{product_name}.columns"
    nodes = [
        Node("linear", (projections[0].inputs[0], weight_name), product_name),
        Node("transpose", (product_name,), columns_name),
    ]
    start = 0
    for projection in projections:
        stop = start + graph.specs[projection.output].shape[-1]
        slice_name = f"{projection.output}.columns"
        nodes.append(Node("slice", (columns_name,), slice_name, {"start": start, "stop": stop}))
        nodes.append(Node("transpose", (slice_name,), projection.output))
        start = stop
    return nodes


def _build_offset_view(input_name: str, view_name: str) -> list[Node]:
    """Build nodes whose output `view_name` equals the input, as all but the first row of a larger tensor."""
    return [
        Node("slice", (input_name,), f"{view_name}.spare", {"start": -1, "stop": 0}),
        Node("concat", (f"{view_name}.spare", input_name), f"{view_name}.whole"),
        Node("slice", (f"{view_name}.whole",), view_name, {"start": 1, "stop": 0}),
    ]


def _build_transposed_view(input_name: str, view_name: str) -> list[Node]:
    """Build nodes whose output `view_name` equals the input, as the transpose of an offset view."""
    transposed_name = f"{view_name}.turned"
    inner_name = f"{view_name}.inner"
    return [
        Node("transpose", (input_name,), transposed_name),
        *_build_offset_view(transposed_name, inner_name),
        Node("transpose", (inner_name,), view_name),
    ]
