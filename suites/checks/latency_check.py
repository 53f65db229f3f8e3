"""Checks a case's times against their ceilings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from ttsconform.fixtures.ops.graph import Graph
from ttsconform.fixtures.ops.precision import Contract
from ttsconform.suites.cases.case_types import Case
from ttsconform.suites.checks import roofline
from ttsconform.suites.checks.growth import (
    compute_growth_exponent,
    find_superlinear_points,
    is_growth_beyond_contention,
)
from ttsconform.suites.checks.roofline import Ceiling, DeviceRates, compute_max_contended_seconds
from ttsconform.suites.checks.verdict import CheckResult
from ttsconform.suites.checks.workload_timing import WorkloadTiming, format_length
from ttsconform.suites.results.budgets import Budget
from ttsconform.suites.results.formatting import format_duration
from ttsconform.suites.results.schema import Verdict

MAX_LOADED_CALIBRATION_ERROR = 3  # how much too high a ceiling calibrated under load may be
GROWTH_NAMES = {2: " (quadratic)", 3: " (cubic)"}


class LatencyViolation(NamedTuple):
    """A measured or predicted time over its limit."""

    message: str
    timings: Sequence[WorkloadTiming]  # the measurements to repeat before it is reported
    is_beyond_contention: bool  # load on the machine cannot explain it
    verdict: Verdict = "slow"


@dataclass(frozen=True)
class LatencyLimits:
    """All that sets the ceilings of one case on one backend. Rates are None if calibration failed."""

    f32_rates: DeviceRates | None
    best_rates: DeviceRates | None  # may have been reached with narrower operands
    budgets: Sequence[Budget] = ()  # those that match the case
    sibling_timings: Mapping[str, Sequence[WorkloadTiming]] = field(default_factory=dict)
    was_calibrated_under_load: bool = False

    def get_roofline_ceiling(
        self, graph: Graph, has_true_widths: bool, contracts: Sequence[Contract] = ()
    ) -> Ceiling | None:
        """Return the roofline ceiling at the rates that apply to `contracts`."""
        is_f32 = all(contract.operand == "f32" for contract in contracts)
        rates = self.f32_rates if is_f32 else self.best_rates
        return roofline.compute_roofline_ceiling(graph, rates, has_true_widths) if rates else None

    def get_case_ceiling(self, case: Case, timing: WorkloadTiming) -> Ceiling | None:
        """Return the roofline ceiling, raised to the minimum for an exact probe."""
        ceiling = self.get_roofline_ceiling(timing.workload.graph, case.has_true_widths, timing.contracts)
        if ceiling and case.is_exact:
            return max(
                ceiling, Ceiling(roofline.MIN_EXACT_PROBE_CEILING_SECONDS, "the least for a probe of values")
            )
        return ceiling

    def is_over_budget(self, timing: WorkloadTiming) -> bool:
        """Whether the time exceeds one of the user's budgets, which are absolute: load excuses nothing."""
        frame_count = timing.workload.frame_count
        return any(timing.warm_seconds > budget.get_limit_seconds(frame_count) for budget in self.budgets)

    def get_ceiling(self, case: Case, timing: WorkloadTiming) -> Ceiling | None:
        """Return the lowest of the roofline, budget and sibling ceilings."""
        workload = timing.workload
        case_ceiling = self.get_case_ceiling(case, timing)
        ceilings = [case_ceiling] if case_ceiling else []
        ceilings += [
            Ceiling(
                budget.get_limit_seconds(workload.frame_count), budget.describe_limit(workload.frame_count)
            )
            for budget in self.budgets
        ]
        ceilings += [
            roofline.compute_sibling_ceiling(name, sibling.warm_seconds)
            for name, timings in self.sibling_timings.items()
            for sibling in timings
            if sibling.workload is workload
        ]
        return min(ceilings, default=None)


def find_growth_violation(case: Case, timings: Sequence[WorkloadTiming]) -> LatencyViolation | None:
    """Find consecutive lengths over which the time grew faster than the work."""
    points = find_superlinear_points([timing.growth_point for timing in timings])
    if not points:
        return None
    exponents = [compute_growth_exponent(*pair) for pair in pairwise(points)]
    message = (
        f"its time grows with the length to the power {', '.join(f'{value:.2f}' for value in exponents)}"
        f"{GROWTH_NAMES.get(round(exponents[-1]), '')}, "
        f"from {format_duration(points[0].seconds)} at {points[0].length:,} "
        f"to {format_duration(points[-1].seconds)} at {points[-1].length:,} {case.length_unit}"
    )
    involved = [timing for timing in timings if timing.growth_point in points]
    return LatencyViolation(
        message, involved, is_growth_beyond_contention(points, involved[-1].workload.graph)
    )


def find_warm_violations(
    case: Case, timings: Sequence[WorkloadTiming], limits: LatencyLimits
) -> list[LatencyViolation]:
    """Find superlinear growth, and the warm time that is furthest over its ceiling."""
    violations = [find_growth_violation(case, timings), _find_ceiling_violation(case, timings, limits)]
    return [violation for violation in violations if violation]


def _find_ceiling_violation(
    case: Case, timings: Sequence[WorkloadTiming], limits: LatencyLimits
) -> LatencyViolation | None:
    candidates = []
    for timing in timings:
        ceiling = limits.get_ceiling(case, timing)
        if ceiling and timing.warm_seconds > ceiling.seconds:
            excess = timing.warm_seconds / compute_max_contended_seconds(
                ceiling.seconds, timing.workload.graph
            )
            candidates.append((excess, timing, ceiling))
    if not candidates:
        return None
    excess, timing, ceiling = max(candidates, key=lambda candidate: candidate[0])
    duration = format_duration(timing.warm_seconds)
    message = f"it takes {duration}{format_length(case, timing.workload)}, over {ceiling}"
    return LatencyViolation(message, [timing], excess > 1 or any(map(limits.is_over_budget, timings)))


def find_cold_violation(
    timing: WorkloadTiming, subject: str, is_new_shape: bool = False
) -> LatencyViolation | None:
    """Check the time of a first call. `subject` names that call in the message."""
    ceiling = roofline.compute_cold_ceiling(timing.warm_seconds, is_new_shape)
    if timing.cold_seconds <= ceiling.seconds:
        return None
    message = f"{subject} takes {format_duration(timing.cold_seconds)}, over {ceiling}"
    max_seconds = compute_max_contended_seconds(ceiling.seconds, timing.workload.graph)
    return LatencyViolation(message, [timing], timing.cold_seconds > max_seconds)


def find_submission_violation(
    case: Case, timings: Sequence[WorkloadTiming], watchdog_seconds: float | None
) -> LatencyViolation | None:
    """Find a warm run that exceeded the watchdog timeout. One is enough to reset a desktop's GPU."""
    timing = max(timings, key=lambda timing: timing.worst_submission_seconds, default=None)
    if not (timing and watchdog_seconds) or timing.worst_submission_seconds <= watchdog_seconds:
        return None
    message = (
        f"one submission{format_length(case, timing.workload)} took "
        f"{format_duration(timing.worst_submission_seconds)}, "
        f"past the watchdog's {format_duration(watchdog_seconds)}"
    )
    max_seconds = compute_max_contended_seconds(watchdog_seconds, timing.workload.graph)
    return LatencyViolation(message, (), timing.worst_submission_seconds > max_seconds, "would-hang")


def check_violations(violations: Sequence[LatencyViolation], is_contended: bool) -> CheckResult:
    """Report `violations`: as `noisy` if the machine was contended and its load can explain them all."""
    message = "; ".join(violation.message for violation in violations)
    if is_contended and not any(violation.is_beyond_contention for violation in violations):
        return CheckResult("latency", "noisy", f"the machine is too busy to be sure that {message}")
    return CheckResult("latency", violations[0].verdict, message)


def check_calibration_quality(
    case: Case, timings: Sequence[WorkloadTiming], limits: LatencyLimits
) -> CheckResult:
    """Pass times that are within their ceilings, unless the rates behind those are unreliable."""
    negligible_seconds = roofline.MIN_NARROW_CEILING_SECONDS
    if case.has_true_widths:
        negligible_seconds = roofline.MIN_ONE_ROW_CEILING_SECONDS
    for timing in timings:
        if timing.warm_seconds <= negligible_seconds:
            continue
        ceiling = limits.get_case_ceiling(case, timing)
        if not ceiling:
            message = "the device's rates could not be measured, so this time has no ceiling"
            return CheckResult("latency", "noisy", message)
        certain_seconds = max(roofline.MIN_CEILING_SECONDS, ceiling.seconds / MAX_LOADED_CALIBRATION_ERROR)
        if limits.was_calibrated_under_load and timing.warm_seconds > certain_seconds:
            duration = format_duration(timing.warm_seconds)
            message = f"{duration} is near a ceiling that was measured on a busy machine"
            return CheckResult("latency", "noisy", message)
    return CheckResult("latency", "pass")
