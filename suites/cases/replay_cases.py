"""Generates the cases that replay a golden's recordings."""

from collections.abc import Iterator
from functools import partial

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.graph import Graph, WeightType
from ttsconform.golden.format import Recording
from ttsconform.golden.store import Golden
from ttsconform.suites.cases.case_types import ReplayCase
from ttsconform.suites.cases.workload import Workload


def generate_weight_variants(
    graph: Graph, weight_types: tuple[WeightType, ...]
) -> Iterator[tuple[WeightType, Graph]]:
    """Yield `graph` in each of `weight_types`, skipping any type but f32 that changes no weight."""
    for weight_type in weight_types:
        variant = graph.with_weight_type(weight_type)
        if weight_type == "f32" or variant.weights != graph.weights:
            yield weight_type, variant


def generate_replay_cases(
    golden: Golden, recording: Recording, weight_types: tuple[WeightType, ...]
) -> Iterator[ReplayCase]:
    """Yield a case that replays `recording` in each applicable one of `weight_types`."""
    for weight_type, graph in generate_weight_variants(recording.graph, weight_types):
        yield ReplayCase(
            manifest=golden.manifest,
            stage=recording.stage,
            op=recording.op,
            node_name=recording.name,
            weight_type=weight_type,
            build_workloads=partial(_build_workloads, golden, recording, graph),
            has_true_widths=golden.manifest.has_true_widths,
            call_count=recording.call_count,
            output_kinds=recording.output_kinds,
        )


def _build_workloads(golden: Golden, recording: Recording, graph: Graph) -> list[Workload]:
    sources = {name: golden.get_source(key) for name, key in recording.tensors.items()}
    workload = Workload(graph, sources, frame_count=recording.frame_count)
    # The stored oracle outputs are valid only for the recorded weight types.
    if recording.oracle and graph.weights == recording.graph.weights:
        workload.load_exact_outputs = partial(_load_oracle_outputs, golden, recording)
    return [workload]


def _load_oracle_outputs(golden: Golden, recording: Recording) -> dict[str, Array]:
    return {name: golden.tensor(key) for name, key in recording.oracle.items()}
