"""Generates the cases of single ops: replays, length sweeps and probes."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache, partial
from typing import cast

from ttsconform.fixtures.ops.graph import Graph, Node, WeightType
from ttsconform.golden.format import GraphTemplate, Manifest
from ttsconform.golden.store import Golden
from ttsconform.suites.cases.case_types import Case, ProbeCase, SweepCase
from ttsconform.suites.cases.probes import generate_probes
from ttsconform.suites.cases.replay_cases import generate_replay_cases
from ttsconform.suites.cases.tiers import Tier
from ttsconform.suites.cases.workload import Workload, compute_signature


def generate_op_cases(golden: Golden, tier: Tier) -> list[Case]:
    """Return the op replays of `golden`, then the length sweep of each selected node with its probes."""
    manifest = golden.manifest
    cases: list[Case] = []
    for recording in manifest.recordings:
        if recording.op is not None:
            cases += generate_replay_cases(golden, recording, tier.weight_types)
    # A model gets each kind of probe once for an op: on the heaviest node of the first stage that has it.
    probe_keys: set[tuple[str, str, str]] = set()
    for template in manifest.templates:
        build_stage_graph = cache(template.build_graph)
        lengths = (template.lengths or (1,))[: tier.op_point_count]
        for node, call_count in _select_sweep_nodes(template.graph, tier):
            sweep = SweepCase(
                manifest=manifest,
                stage=template.stage,
                op=node.op,
                node_name=node.output,
                weight_type=cast(WeightType, template.graph.get_weight_type(node)),
                build_workloads=partial(_build_sweep_workloads, build_stage_graph, node, lengths),
                has_true_widths=True,
                call_count=call_count,
                length_unit=template.unit,
            )
            cases.append(sweep)
            for probe in _generate_probe_cases(manifest, template, node, tier):
                probe_key = (node.op, probe.kind, probe.weight_type)
                if probe_key not in probe_keys:
                    probe_keys.add(probe_key)
                    cases.append(probe)
    return cases


def _build_sweep_workloads(
    build_stage_graph: Callable[[int], Graph], node: Node, lengths: Sequence[int]
) -> list[Workload]:
    workloads: dict[bytes, Workload] = {}  # by signature, so a node that does not grow has one point
    for length in lengths:
        graph = build_stage_graph(length).extract_node(node)
        workloads.setdefault(compute_signature(graph), Workload(graph, length=length))
    return list(workloads.values())


def _generate_probe_cases(
    manifest: Manifest, template: GraphTemplate, node: Node, tier: Tier
) -> Iterator[ProbeCase]:
    graph = template.graph.extract_node(node).with_weight_type("f32")
    for probe in generate_probes(graph, tier):
        yield ProbeCase(
            manifest=manifest,
            stage=template.stage,
            op=node.op,
            node_name=node.output,
            kind=probe.kind,
            weight_type=probe.weight_type,
            build_workloads=partial(list, [probe.workload]),
            has_true_widths=probe.has_true_widths,
            is_exact=probe.is_exact,
            is_shared_across_models=probe.is_shared_across_models,
        )


def _select_sweep_nodes(graph: Graph, tier: Tier) -> list[tuple[Node, int]]:
    """Return the nodes to sweep, heaviest first, each with the number of nodes that share its signature."""
    signatures = {node.output: compute_signature(graph.extract_node(node)) for node in graph.nodes}
    call_counts = Counter(signatures.values())
    selected: dict[Hashable, Node] = {}
    for node in sorted(graph.nodes, key=graph.compute_work, reverse=True):
        key = signatures[node.output] if tier.sweeps_every_signature else _get_similarity_key(graph, node)
        selected.setdefault(key, node)
    return [(node, call_counts[signatures[node.output]]) for node in selected.values()]


def _get_similarity_key(graph: Graph, node: Node) -> Hashable:
    # Convolutions stress a kernel differently with few long channels than with many short ones.
    length = graph.specs[node.inputs[0]].shape[-1] if node.schema.is_convolution else 0
    return (node.op, length, graph.get_weight_type(node))
