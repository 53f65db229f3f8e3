"""Repeats the measurements behind a latency violation, so that only a reproducible one is reported."""

from collections.abc import Sequence

from ttsconform.suites.cases.case_types import Case
from ttsconform.suites.checks.latency_check import (
    LatencyLimits,
    LatencyViolation,
    check_calibration_quality,
    check_violations,
    find_cold_violation,
    find_warm_violations,
)
from ttsconform.suites.checks.verdict import CheckResult
from ttsconform.suites.checks.workload_timing import WorkloadTiming, format_length
from ttsconform.suites.execution.backend_context import BackendContext
from ttsconform.suites.execution.timing import repeat_cold_timing, repeat_timing

REPEAT_COUNT = 2


def confirm_latency(
    context: BackendContext, case: Case, timings: Sequence[WorkloadTiming], limits: LatencyLimits
) -> CheckResult:
    """Check `timings` against `limits`, measuring again each one that violates them."""
    is_contended = False
    for _ in range(REPEAT_COUNT):
        violations = find_warm_violations(case, timings, limits)
        for timing in dict.fromkeys(timing for violation in violations for timing in violation.timings):
            repeat_timing(context, timing)
        if all(violation.is_beyond_contention for violation in violations):
            break
        is_contended = is_contended or context.detect_contention()
    if violations := find_warm_violations(case, timings, limits):
        return check_violations(violations, is_contended)
    if cold_violation := _confirm_cold_violation(context, case, timings):
        return check_under_load(context, [cold_violation])
    return check_calibration_quality(case, timings, limits)


def check_under_load(context: BackendContext, violations: Sequence[LatencyViolation]) -> CheckResult:
    """Report `violations`, after testing for contention if load could explain them."""
    is_certain = any(violation.is_beyond_contention for violation in violations)
    return check_violations(violations, is_contended=not is_certain and context.detect_contention())


def _confirm_cold_violation(
    context: BackendContext, case: Case, timings: Sequence[WorkloadTiming]
) -> LatencyViolation | None:
    for index, timing in enumerate(timings):
        subject = f"its first call{format_length(case, timing.workload)}"
        if not find_cold_violation(timing, subject, is_new_shape=index > 0):
            continue
        repeat_cold_timing(context, timing, earlier_timings=timings[:index][-1:])
        if violation := find_cold_violation(timing, subject, is_new_shape=index > 0):
            return violation
    return None
