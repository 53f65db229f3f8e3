"""Builds a case's entry of `results.json` from its check results and measurements."""

from base64 import b64encode
from collections.abc import Sequence

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.suites.cases.case_types import Case, ReplayCase
from ttsconform.suites.cases.workload import Workload, estimate_work, format_shapes
from ttsconform.suites.checks.expected_values import get_exact_outputs
from ttsconform.suites.checks.growth import predict_seconds
from ttsconform.suites.checks.latency_check import LatencyLimits
from ttsconform.suites.checks.verdict import CheckResult, determine_verdict
from ttsconform.suites.checks.workload_timing import WorkloadTiming
from ttsconform.suites.execution.measurements import CaseMeasurements
from ttsconform.suites.execution.scenario_session import ScenarioCase
from ttsconform.suites.results.schema import Audio, Result, SweepPoint


def build_result(
    backend_name: str, case: Case, check_results: Sequence[CheckResult], worker_output: str
) -> Result:
    """Return a result that holds the case's identity and verdict."""
    verdict, message = determine_verdict(check_results)
    return Result(
        id=case.id,
        backend=backend_name,
        model=case.manifest.model,
        stage=case.stage,
        op=case.op,
        verdict=verdict,
        message=message,
        kind=case.kind,
        weight_type=case.weight_type,
        node_name=case.node_name,
        has_true_widths=case.has_true_widths,
        call_count=case.call_count,
        output=worker_output,
    )


def add_measurements(
    result: Result, case: Case, measurements: CaseMeasurements, limits: LatencyLimits | None
) -> None:
    """Add the figures behind the verdict to `result`. `limits` is None if no time was checked."""
    workload = measurements.current_workload
    if measurements.timings and not measurements.worker_failure:
        workload = measurements.timings[-1].workload
        result.peak_bytes = measurements.timings[-1].peak_bytes
    result.shapes = format_shapes(workload.graph)
    result.contract = "; ".join(dict.fromkeys(map(str, measurements.contracts)))
    result.busy = measurements.was_busy
    if not case.op:
        result.failing_op = _get_failing_op(result, measurements)
    if value_check := measurements.value_check:
        result.accuracy = value_check.accuracy
        result.diagnosis = value_check.diagnosis
        result.layers = value_check.layer_errors
    result.diagnosis = result.diagnosis or measurements.diagnosis
    points = []
    if limits:
        points = [_build_measured_point(case, timing, limits) for timing in measurements.timings]
        _add_timing(result, case, measurements.timings[-1], points[-1])
    if (limits or not measurements.timings) and (case.length_unit or not isinstance(case, ScenarioCase)):
        points += [_build_skipped_point(case, rest, measurements) for rest in case.workloads[len(points) :]]
    if len(points) > 1:
        result.unit = case.length_unit
        result.sweep_points = points
    is_worth_hearing = case.manifest.weights == "trained" or result.verdict == "wrong"
    if isinstance(case, ReplayCase) and is_worth_hearing and measurements.audio_outputs:
        name, actual = next(iter(measurements.audio_outputs.items()))
        reference = get_exact_outputs(workload)[name]
        result.audio = Audio(case.manifest.sample_rate, _encode_samples(reference), _encode_samples(actual))
    if measurements.audio_tracks:
        result.audio = Audio(case.manifest.sample_rate, *map(_encode_samples, measurements.audio_tracks))


def _get_failing_op(result: Result, measurements: CaseMeasurements) -> str | None:
    if measurements.predicted_timeout and result.verdict != "pass":
        return measurements.predicted_timeout.graph.nodes[0].op
    failure = measurements.worker_failure
    if failure and failure.node_index is not None:
        return measurements.current_workload.graph.nodes[failure.node_index].op
    return measurements.value_check.failing_op if measurements.value_check else None


def _build_measured_point(case: Case, timing: WorkloadTiming, limits: LatencyLimits) -> SweepPoint:
    ceiling = limits.get_ceiling(case, timing)
    return SweepPoint(
        length=timing.workload.length,
        state="measured",
        time_ms=_convert_to_milliseconds(timing.warm_seconds),
        cold_ms=_convert_to_milliseconds(timing.cold_seconds),
        ceiling_ms=_convert_to_milliseconds(ceiling.seconds) if ceiling else None,
        submission_ms=_convert_to_milliseconds(timing.submission_seconds),
    )


def _build_skipped_point(case: Case, workload: Workload, measurements: CaseMeasurements) -> SweepPoint:
    if not (measurements.predicted_timeout and case.op):
        return SweepPoint(workload.length, "not-reached")
    seconds = predict_seconds(measurements.predicted_timeout.history, estimate_work(workload.graph))
    return SweepPoint(workload.length, "predicted", _convert_to_milliseconds(seconds))


def _add_timing(result: Result, case: Case, timing: WorkloadTiming, point: SweepPoint) -> None:
    result.time_ms = point.time_ms
    result.cold_ms = point.cold_ms
    result.ceiling_ms = point.ceiling_ms
    result.frame_count = timing.workload.frame_count
    if result.frame_count:
        result.audio_ms = result.frame_count * 1e3 * case.manifest.frame_samples / case.manifest.sample_rate


def _convert_to_milliseconds(seconds: float) -> float:
    return float(f"{seconds * 1e3:.4g}")


def _encode_samples(samples: Array) -> str:
    return b64encode(samples.astype("<f4").tobytes()).decode()
