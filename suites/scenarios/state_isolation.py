"""Checks that an output does not depend on earlier requests, other graphs or stale memory."""

from collections.abc import Iterator, Sequence
from functools import partial
from math import prod

import numpy as np

from ttsconform.fixtures.ops.graph import Graph, Node, Spec
from ttsconform.fixtures.ops.sources import Ids, Source, create_given_source
from ttsconform.suites.cases.tiers import Tier
from ttsconform.suites.cases.workload import Workload
from ttsconform.suites.checks.expected_values import get_exact_outputs
from ttsconform.suites.execution.scenario_session import ScenarioCase, ScenarioSession
from ttsconform.suites.scenarios.recorded_stage import RecordedStage
from ttsconform.suites.scenarios.token_agreement import report_token_agreement

LARGER_GRAPH_ROW_COUNT = 18
NAN_TENSOR_SIZE_COUNT = 8
NAN_TENSOR_COPY_COUNT = 3
NAN_SCRATCH_ELEMENT_COUNT = 2**18


def generate_cases(stage: RecordedStage, tier: Tier) -> Iterator[ScenarioCase]:
    """Yield `repeats`, `a-b-a` and `dirty-memory`, and for a vocoder `utterances` and `graph-replay`."""
    if stage.is_decoder or (stage.is_vocoder and tier.select_value(False, True, True)):
        alternate_requests = partial(_alternate_requests, tier.select_value(8, 24, 400))
        yield stage.create_stage_case("repeats", partial(build_requests, stage, 2), alternate_requests)
        yield stage.create_stage_case(
            "a-b-a", partial(_build_recorded_and_larger, stage), _run_around_larger_graph
        )
        yield stage.create_stage_case("dirty-memory", lambda: [stage.recorded_workload], _run_after_nan_fill)
    if stage.is_vocoder:
        build_utterances = partial(_build_utterances, stage, tier.select_value(2, 6, 12))
        yield stage.create_stage_case("utterances", build_utterances, run_requests)
        yield stage.create_stage_case("graph-replay", build_utterances, run_requests, mode="graph-replay")


def build_requests(stage: RecordedStage, request_count: int) -> list[Workload]:
    """Build `request_count` workloads of one shape: the recorded inputs first, then seeded ones."""
    recorded_sources = stage.recorded_workload.sources
    seeded_requests = [
        Workload(stage.graph, recorded_sources | stage.create_seeded_inputs(seed))
        for seed in range(1, request_count)
    ]
    return [stage.recorded_workload, *seeded_requests]


def run_requests(session: ScenarioSession, workloads: Sequence[Workload]) -> None:
    """Run and check workloads of one shape in order, on one loaded program."""
    actual_runs = []
    for index, workload in enumerate(workloads):
        if index == 0:
            outputs = session.load_and_run(workload)
        else:
            outputs = session.run_again(_select_changed_inputs(session, workload))
        session.check_outputs(outputs, f"on request {index + 1} of {len(workloads)}", workload)
        actual_runs.append(outputs)
    expected_runs = [get_exact_outputs(workload) for workload in workloads]
    report_token_agreement(session, "frame", actual_runs, expected_runs)


def _build_utterances(stage: RecordedStage, request_count: int) -> list[Workload]:
    """Build the requests, plus one that repeats a single frame, as a pause does."""
    id_inputs = [name for name, source in stage.create_seeded_inputs(0).items() if isinstance(source, Ids)]
    pause_sources = stage.recorded_workload.sources | dict.fromkeys(id_inputs, Ids(0, rows=1))
    return [*build_requests(stage, request_count), Workload(stage.graph, pause_sources)]


def _select_changed_inputs(session: ScenarioSession, workload: Workload) -> dict[str, Source]:
    """Return the inputs that differ from the last run's. The caches do not, so they keep their contents."""
    previous_sources = session.current_workload.sources
    return {
        name: workload.sources[name]
        for name in workload.graph.inputs
        if workload.sources[name] != previous_sources[name]
    }


def _alternate_requests(run_count: int, session: ScenarioSession, workloads: Sequence[Workload]) -> None:
    """Alternate two requests. A run that does not wait for its upload reads the other request."""
    run_requests(session, [workloads[index % 2] for index in range(run_count)])
    session.pass_message = ""
    session.layer_errors = []


def _build_recorded_and_larger(stage: RecordedStage) -> list[Workload]:
    larger_graph = stage.resize_graph(LARGER_GRAPH_ROW_COUNT, cache_capacity=4 * LARGER_GRAPH_ROW_COUNT)
    return [stage.recorded_workload, stage.create_workload(larger_graph)]


def _run_around_larger_graph(session: ScenarioSession, workloads: Sequence[Workload]) -> None:
    recorded, larger = workloads
    session.check_outputs(session.load_and_run(recorded), "on the first request")
    session.run_other_workload(larger, "in a larger graph, loaded beside the first")
    session.check_outputs(session.run_again(), "right at first, but after a larger graph ran")
    session.check_outputs(
        session.load_and_run(recorded), "right at first, but when reloaded after a larger graph"
    )


def _run_after_nan_fill(session: ScenarioSession, workloads: Sequence[Workload]) -> None:
    (workload,) = workloads
    session.load_and_run(_build_nan_fill_workload(workload.graph))
    session.check_outputs(session.load_and_run(workload), "in memory that held NaN")


def _build_nan_fill_workload(graph: Graph) -> Workload:
    """Build a workload that writes NaN to tensors of the sizes in `graph`, for the allocator to reuse.

    It uses `scale`, in which no engine asserts that the values are finite.
    """
    sizes = sorted({prod(spec.shape) for spec in graph.specs.values()})
    step = max(1, len(sizes) // NAN_TENSOR_SIZE_COUNT)
    fill_sizes = sizes[::-step] * NAN_TENSOR_COPY_COUNT
    fill_sizes.append(NAN_SCRATCH_ELEMENT_COUNT)
    inputs = {f"nan.{index}": Spec((1, size)) for index, size in enumerate(fill_sizes)}
    nodes = tuple(Node("scale", (name,), f"{name}.copy", {"factor": 2.0}) for name in inputs)
    fill_graph = Graph(inputs, {}, nodes, tuple(node.output for node in nodes))
    sources = {name: create_given_source(np.full(spec.shape, np.nan)) for name, spec in inputs.items()}
    return Workload(fill_graph, sources)
