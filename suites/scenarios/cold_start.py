"""Times the first request of a new process, from the prompt to the first chunk of audio."""

from collections.abc import Mapping, Sequence
from functools import partial

from ttsconform.suites.cases.workload import Workload
from ttsconform.suites.checks.latency_check import find_cold_violation
from ttsconform.suites.checks.roofline import compute_cold_ceiling
from ttsconform.suites.checks.workload_timing import WorkloadTiming
from ttsconform.suites.execution.latency import check_under_load
from ttsconform.suites.execution.scenario_session import ScenarioCase, ScenarioFailure, ScenarioSession
from ttsconform.suites.execution.timing import restart_worker, time_warm_runs
from ttsconform.suites.results.formatting import format_duration
from ttsconform.suites.scenarios.recorded_stage import RecordedStage
from ttsconform.suites.scenarios.streaming import SHORT_CHUNK_FRAME_COUNT


def create_first_audio_case(earlier_stages: Sequence[RecordedStage], vocoder: RecordedStage) -> ScenarioCase:
    """Create the `first-audio` case, which runs `earlier_stages` and then `vocoder` in a new worker."""

    def build_workloads() -> list[Workload]:
        first_chunk = vocoder.create_workload(vocoder.resize_graph(SHORT_CHUNK_FRAME_COUNT))
        return [*(stage.recorded_workload for stage in earlier_stages), first_chunk]

    # A stage that makes one frame per call runs once for each frame of the chunk.
    call_counts = {
        stage.name: SHORT_CHUNK_FRAME_COUNT if stage.recording.frame_count == 1 else 1
        for stage in (*earlier_stages, vocoder)
    }
    return vocoder.create_stage_case("first-audio", build_workloads, partial(_check_first_audio, call_counts))


def _check_first_audio(
    call_counts: Mapping[str, int], session: ScenarioSession, workloads: Sequence[Workload]
) -> None:
    """Check each stage's first call against its cold ceiling. `call_counts` is by stage name."""
    workloads_by_stage = dict(zip(call_counts, workloads, strict=True))
    timings = _time_first_request(session, workloads_by_stage)
    if any(_compute_ceiling_ratio(timing) > 1 for timing in timings.values()):
        for name, repeated_timing in _time_first_request(session, workloads_by_stage).items():
            timings[name].cold_seconds = min(timings[name].cold_seconds, repeated_timing.cold_seconds)

    warm_seconds = sum(call_counts[name] * timing.warm_seconds for name, timing in timings.items())
    cold_penalty_seconds = sum(timing.cold_seconds - timing.warm_seconds for timing in timings.values())
    session.pass_message = (
        f"the first {SHORT_CHUNK_FRAME_COUNT} frames take "
        f"{format_duration(warm_seconds + cold_penalty_seconds)}, "
        f"and {format_duration(warm_seconds)} once warm"
    )

    slowest_stage_name = max(timings, key=lambda name: _compute_ceiling_ratio(timings[name]))
    violation = find_cold_violation(timings[slowest_stage_name], f"the first {slowest_stage_name}")
    if violation:
        check_result = check_under_load(session.context, [violation])
        raise ScenarioFailure(check_result.verdict, f"{check_result.message}; {session.pass_message}")


def _time_first_request(
    session: ScenarioSession, workloads_by_stage: Mapping[str, Workload]
) -> dict[str, WorkloadTiming]:
    """Restart the worker, then run, check and time each stage."""
    context = session.context
    restart_worker(context)  # a server initializes its libraries before it accepts a request
    timings = {}
    for name, workload in workloads_by_stage.items():
        session.check_outputs(session.load_and_run(workload), f"in the first {name} of a new process")
        time_warm_runs(context, session.loaded_timing)
        timings[name] = session.loaded_timing
    return timings


def _compute_ceiling_ratio(timing: WorkloadTiming) -> float:
    return timing.cold_seconds / compute_cold_ceiling(timing.warm_seconds, is_new_shape=False).seconds
