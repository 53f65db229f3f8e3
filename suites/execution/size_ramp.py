"""Runs an op at increasing sizes and extrapolates its time, so that no unsafe size is submitted."""

from collections.abc import Sequence
from functools import cache

from ttsconform.fixtures.ops.graph import Graph
from ttsconform.suites.cases.workload import Workload, estimate_work
from ttsconform.suites.checks.growth import predict_seconds
from ttsconform.suites.checks.timeout_prediction import PredictedTimeout
from ttsconform.suites.checks.workload_timing import WorkloadTiming
from ttsconform.suites.execution.backend_context import BackendContext
from ttsconform.suites.execution.timing import time_first_run, time_warm_runs

MAX_STEP_FACTOR = 4  # a step doubles the length of a quadratic kernel, or both channel counts
PREDICTION_MARGIN = 1.5
STEP_WARM_SECONDS = 0.001


def ramp_up_workload(
    context: BackendContext, steps: Sequence[Graph], limit_seconds: float
) -> PredictedTimeout | None:
    """Return None if the last of `steps`, which is not run, is predicted to fit in `limit_seconds`."""
    safe_seconds = limit_seconds / PREDICTION_MARGIN

    @cache
    def time_step(index: int) -> WorkloadTiming:
        timing = time_first_run(context, Workload(steps[index]))
        time_warm_runs(context, timing, STEP_WARM_SECONDS)
        return timing

    def measure_step(index: int) -> tuple[float, float]:
        return estimate_work(steps[index]), context.get_blocking_seconds(time_step(index))

    index = 0
    while index < len(steps) - 1:
        _, seconds = measure_step(index)
        if seconds * MAX_STEP_FACTOR > safe_seconds:
            # Use the adjacent step: fixed costs in a much smaller one would hide the final slope.
            history = [measure_step(step) for step in (index - 1, index) if step >= 0]
            if index == 0 or predict_seconds(history, estimate_work(steps[index + 1])) > safe_seconds:
                return PredictedTimeout(steps[-1], time_step(index), history)
        step_count = 1
        while seconds * MAX_STEP_FACTOR ** (step_count + 1) < safe_seconds:
            step_count += 1
        index += step_count
    return None
