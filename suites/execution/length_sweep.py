"""Decides whether a length sweep continues to its next point."""

from collections.abc import Sequence

from ttsconform.suites.cases.case_types import Case
from ttsconform.suites.cases.tiers import Tier
from ttsconform.suites.cases.workload import Workload, estimate_work
from ttsconform.suites.checks.growth import (
    TimingHistory,
    find_superlinear_points,
    is_growth_beyond_contention,
    is_superlinear,
    predict_seconds,
)
from ttsconform.suites.checks.timeout_prediction import PredictedTimeout
from ttsconform.suites.checks.workload_timing import WorkloadTiming
from ttsconform.suites.execution.backend_context import BackendContext
from ttsconform.suites.execution.size_ramp import PREDICTION_MARGIN
from ttsconform.suites.execution.timing import repeat_timing

MIN_POINT_COUNT = 3
EXTENDED_BUDGET_FACTOR = 4  # of the tier's time for one point, until `MIN_POINT_COUNT` is reached
MAX_EXTENDED_POINT_SECONDS = 3.0  # for a stage, and to confirm superlinear growth


def predict_next_timeout(
    context: BackendContext, case: Case, timings: Sequence[WorkloadTiming], next_workload: Workload
) -> PredictedTimeout | None:
    """Return the evidence if an op's `next_workload` would come too close to the watchdog timeout."""
    if not (context.watchdog_seconds and case.op):
        return None
    safe_seconds = context.watchdog_seconds / PREDICTION_MARGIN
    if _predict_next_blocking_seconds(context, timings, next_workload) <= safe_seconds:
        return None
    repeat_timing(context, timings[-1])
    if _predict_next_blocking_seconds(context, timings, next_workload) <= safe_seconds:
        return None
    return PredictedTimeout(case.workloads[-1].graph, timings[-1], _get_blocking_history(context, timings))


def is_within_time_budget(
    context: BackendContext,
    tier: Tier,
    case: Case,
    timings: Sequence[WorkloadTiming],
    next_workload: Workload,
) -> bool:
    """Whether the tier allows the predicted time of `next_workload`, or a suspected fault justifies it."""
    if context.watchdog_seconds and case.op:
        history = _get_blocking_history(context, timings)
        if predict_seconds(history, estimate_work(case.workloads[-1].graph)) > context.watchdog_seconds:
            return True  # the intermediate points must confirm the predicted timeout
    points = [timing.growth_point for timing in timings]
    history = [(point.work, point.seconds) for point in points]
    predicted_seconds = predict_seconds(history, estimate_work(next_workload.graph))
    if not case.op:
        return predicted_seconds < MAX_EXTENDED_POINT_SECONDS
    is_suspected = len(points) > 1 and is_superlinear(*points[-2:])
    if is_suspected and not is_growth_beyond_contention(find_superlinear_points(points), next_workload.graph):
        return predicted_seconds < MAX_EXTENDED_POINT_SECONDS
    if len(points) < MIN_POINT_COUNT:
        return predicted_seconds < EXTENDED_BUDGET_FACTOR * tier.max_point_seconds
    return predicted_seconds < tier.max_point_seconds


def _get_blocking_history(context: BackendContext, timings: Sequence[WorkloadTiming]) -> TimingHistory:
    return [
        (estimate_work(timing.workload.graph), context.get_blocking_seconds(timing)) for timing in timings
    ]


def _predict_next_blocking_seconds(
    context: BackendContext, timings: Sequence[WorkloadTiming], next_workload: Workload
) -> float:
    history = _get_blocking_history(context, timings)
    work = estimate_work(next_workload.graph)
    seconds = predict_seconds(history, work)
    if len(history) == 1:  # one point gives no slope: assume a quadratic kernel
        return seconds * work / history[0][0]
    return seconds
