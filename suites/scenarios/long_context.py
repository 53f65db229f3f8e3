"""Runs a decoder on long prompts and long caches, and checks how its time and memory grow."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from ttsconform.fixtures.ops.sources import Positions, create_given_source
from ttsconform.suites.cases.tiers import Tier
from ttsconform.suites.cases.workload import Workload, estimate_work
from ttsconform.suites.checks.growth import predict_seconds
from ttsconform.suites.checks.memory_check import compute_memory_ceiling_bytes, describe_excess_memory
from ttsconform.suites.execution.scenario_session import (
    Outputs,
    ScenarioCase,
    ScenarioFailure,
    ScenarioSession,
)
from ttsconform.suites.execution.size_ramp import PREDICTION_MARGIN
from ttsconform.suites.scenarios.recorded_stage import RecordedStage

PROMPT_LENGTHS = (128, 256, 512, 1024, 2048, 4096)
LONG_CACHE_ROW_COUNT = 2048
RANDOM_CHECKED_ROW_COUNT = 24


def generate_cases(decoder: RecordedStage, tier: Tier) -> Iterator[ScenarioCase]:
    """Yield `long-cache` and `long-prompt`."""
    yield decoder.create_stage_case("long-cache", partial(_build_long_cache_workloads, decoder))
    lengths = tier.select_value((256, 1024), PROMPT_LENGTHS[:-1], PROMPT_LENGTHS)
    max_prefill_seconds = tier.select_value(10, 2, 60)
    yield decoder.create_stage_case(
        "long-prompt",
        partial(_build_prompt_workloads, decoder, lengths),
        partial(_sweep_prompt_lengths, decoder, max_prefill_seconds),
        length_unit="rows",
    )


def _build_long_cache_workloads(decoder: RecordedStage) -> Iterator[Workload]:
    (position_input,) = decoder.position_inputs
    for cache_capacity in (LONG_CACHE_ROW_COUNT, LONG_CACHE_ROW_COUNT + 1):
        graph = decoder.resize_graph(1, cache_capacity)
        inputs = {position_input: Positions(cache_capacity - 1)}
        yield decoder.create_workload(graph, inputs, label=f"at {cache_capacity:,} cached rows")


def _build_prompt_workloads(decoder: RecordedStage, lengths: Sequence[int]) -> list[Workload]:
    return [
        decoder.create_workload(decoder.add_cache_outputs(decoder.resize_graph(length)), length=length)
        for length in lengths
    ]


def _sweep_prompt_lengths(
    decoder: RecordedStage,
    max_prefill_seconds: float,
    session: ScenarioSession,
    workloads: Sequence[Workload],
) -> None:
    """Time and check each prefill, stopping before one that is predicted to take too long."""
    limit_seconds = max_prefill_seconds
    if session.context.watchdog_seconds:
        limit_seconds = min(limit_seconds, session.context.watchdog_seconds / PREDICTION_MARGIN)
    baseline_bytes = None
    for workload in workloads:
        history = [(estimate_work(timing.workload.graph), timing.warm_seconds) for timing in session.timings]
        if history and predict_seconds(history, estimate_work(workload.graph)) > limit_seconds:
            return
        outputs = session.load_and_run(workload)
        session.time_loaded_workload()
        _check_sampled_rows(decoder, session, workload, outputs)
        used_bytes = _measure_used_bytes(session)
        if baseline_bytes is None:
            baseline_bytes = used_bytes
        if used_bytes - baseline_bytes > compute_memory_ceiling_bytes(workload.graph):
            _confirm_excess_memory(session, workloads[0], workload)


def _check_sampled_rows(
    decoder: RecordedStage, session: ScenarioSession, workload: Workload, outputs: Outputs
) -> None:
    """Check a sample of rows. The oracle uses the backend's own cache, so its cost is not quadratic."""
    length = workload.length
    is_row_finite = np.isfinite(np.hstack(list(outputs.values()))).all(axis=1)
    first_non_finite_row = np.flatnonzero(~is_row_finite)[:1]
    fixed_rows = [0, length // 2 - 1, length // 2, length - 1, *first_non_finite_row]
    random_rows = np.random.default_rng(length).integers(length, size=RANDOM_CHECKED_ROW_COUNT)
    row_indices = np.union1d(fixed_rows, random_rows)

    caches = {name: outputs[output] for name, output in decoder.updated_caches.items()}
    arrays = decoder.select_input_rows(workload, row_indices) | caches
    inputs = {name: create_given_source(array) for name, array in arrays.items()}
    graph = decoder.add_cache_outputs(decoder.resize_graph(len(row_indices), cache_capacity=length))
    sampled_outputs = {name: outputs[name][row_indices] for name in decoder.graph.outputs}
    session.check_outputs(outputs | sampled_outputs, "", decoder.create_workload(graph, inputs))


def _measure_used_bytes(session: ScenarioSession) -> int:
    usage = session.context.supervisor.query_memory()
    return usage.host_bytes + usage.device_bytes


def _confirm_excess_memory(session: ScenarioSession, baseline: Workload, workload: Workload) -> None:
    """Measure both workloads again before failing: another program may have allocated device memory."""
    session.load_and_run(baseline)
    baseline_bytes = _measure_used_bytes(session)
    session.load_and_run(workload)
    added_bytes = _measure_used_bytes(session) - baseline_bytes
    ceiling_bytes = compute_memory_ceiling_bytes(workload.graph)
    if added_bytes > ceiling_bytes:
        message = describe_excess_memory(added_bytes, ceiling_bytes, workload.length, baseline.length)
        raise ScenarioFailure("leak", message)
