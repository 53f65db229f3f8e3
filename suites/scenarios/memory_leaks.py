"""Checks that memory use stops growing, over repeated calls and over changing shapes."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from ttsconform.fixtures.ops.graph import Graph
from ttsconform.fixtures.ops.resizing import resize_length
from ttsconform.suites.cases.tiers import Tier
from ttsconform.suites.cases.workload import Workload
from ttsconform.suites.checks.memory_check import (
    LEAK_ROUND_COUNT,
    MAX_GROWTH_BYTES_PER_CALL,
    MAX_GROWTH_BYTES_PER_SHAPE,
    describe_leak,
    list_growing_memory_kinds,
)
from ttsconform.suites.execution.scenario_session import (
    ScenarioCase,
    ScenarioFailure,
    ScenarioSession,
    check_each_workload,
)
from ttsconform.suites.scenarios.recorded_stage import RecordedStage, create_op_case

FIRST_LENGTH = 20


def generate_cases(stage: RecordedStage, tier: Tier) -> Iterator[ScenarioCase]:
    """Yield `leak-calls` for a decoder and `leak-shapes` for a vocoder."""
    if stage.is_decoder:
        script = partial(_repeat_calls, stage, tier.select_value(20, 100, 500))
        yield stage.create_stage_case("leak-calls", lambda: [stage.recorded_workload], script)
    if stage.is_vocoder:
        shape_count = tier.select_value(8, 16, 50)
        for node in stage.find_largest_nodes(lambda node: node.op == "conv1d"):
            build_workloads = partial(_build_shape_workloads, stage.graph.extract_node(node), shape_count)
            yield create_op_case(
                stage.golden.manifest, stage.name, node.op, "leak-shapes", build_workloads, _repeat_loads
            )


def _repeat_calls(
    stage: RecordedStage, call_count: int, session: ScenarioSession, workloads: Sequence[Workload]
) -> None:
    (workload,) = workloads
    inputs = {name: workload.sources[name] for name in stage.create_seeded_inputs(0)}

    def run_round() -> None:
        for _ in range(call_count):
            outputs = session.run_again(inputs)
        session.check_outputs(outputs, f"after {call_count} calls or more", workload)

    session.load_and_run(workload)
    _check_memory_growth(session, run_round, call_count, "call", MAX_GROWTH_BYTES_PER_CALL)


def _build_shape_workloads(graph: Graph, shape_count: int) -> list[Workload]:
    lengths = range(FIRST_LENGTH, FIRST_LENGTH + shape_count)
    return [Workload(resize_length(graph, length), label=f"at a length of {length}") for length in lengths]


def _repeat_loads(session: ScenarioSession, workloads: Sequence[Workload]) -> None:
    run_round = partial(check_each_workload, session, workloads)
    _check_memory_growth(session, run_round, len(workloads), "shape", MAX_GROWTH_BYTES_PER_SHAPE)


def _check_memory_growth(
    session: ScenarioSession,
    run_round: Callable[[], None],
    iteration_count: int,
    unit: str,
    max_growth_bytes: int,
) -> None:
    """Run rounds until memory stops growing, and fail with `leak` if it grows in all of them.

    A round has `iteration_count` iterations, `unit` names one, and `max_growth_bytes` is the limit for one.
    """
    supervisor = session.context.supervisor
    run_round()  # fills the engine's caches
    samples = [supervisor.query_memory()]
    for _ in range(LEAK_ROUND_COUNT):
        run_round()
        samples.append(supervisor.query_memory())
        growing_kinds = list_growing_memory_kinds(samples, iteration_count * max_growth_bytes)
        if not growing_kinds:
            measured_kinds = "host and device" if samples[-1].device_bytes else "host"
            total_count = len(samples) * iteration_count
            session.pass_message = f"{measured_kinds} memory stopped growing within {total_count:,} {unit}s"
            return
    message = describe_leak(samples, growing_kinds[0], iteration_count, unit, max_growth_bytes)
    raise ScenarioFailure("leak", message)
