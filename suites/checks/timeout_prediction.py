"""Checks a workload that was not run, because its predicted time was unsafe."""

from collections.abc import Sequence
from typing import NamedTuple

from ttsconform.fixtures.ops.graph import Graph
from ttsconform.suites.cases.case_types import Case
from ttsconform.suites.cases.workload import estimate_work, format_shapes
from ttsconform.suites.checks.growth import TimingHistory, predict_seconds
from ttsconform.suites.checks.latency_check import LatencyViolation, find_growth_violation
from ttsconform.suites.checks.roofline import Ceiling, compute_max_contended_seconds
from ttsconform.suites.checks.workload_timing import WorkloadTiming, format_length
from ttsconform.suites.results.formatting import format_duration


class PredictedTimeout(NamedTuple):
    """The evidence that a one-node graph is unsafe to run."""

    graph: Graph  # at the largest size that the case asks for
    last_timing: WorkloadTiming  # of the largest size that ran
    history: TimingHistory

    @property
    def seconds(self) -> float:
        return predict_seconds(self.history, estimate_work(self.graph))


def describe_prediction(case: Case, prediction: PredictedTimeout, is_sweep: bool) -> str:
    """State the predicted time and the measurement that it was extrapolated from."""
    (node,) = prediction.graph.nodes
    subject = "it" if case.op else f"its node {node.output} ({node.op})"
    target = format_length(case, case.workloads[-1]) if is_sweep else ""
    measured = prediction.last_timing.workload
    basis = format_length(case, measured) or f" for {format_shapes(measured.graph)}"
    return (
        f"{subject} would take about {format_duration(prediction.seconds)}{target}, "
        f"extrapolated from {format_duration(prediction.history[-1][1])}{basis}"
    )


def find_watchdog_violation(
    case: Case,
    prediction: PredictedTimeout,
    description: str,
    timings: Sequence[WorkloadTiming],
    watchdog_seconds: float | None,
) -> LatencyViolation | None:
    """Report `would-hang` if the predicted time exceeds `watchdog_seconds`."""
    if not watchdog_seconds or prediction.seconds <= watchdog_seconds:
        return None
    message = f"{description}: past the watchdog's {format_duration(watchdog_seconds)}, so it was not run"
    if growth := find_growth_violation(case, timings):
        message += f"; {growth.message}"
    return LatencyViolation(message, (), _is_beyond_contention(prediction, watchdog_seconds), "would-hang")


def find_predicted_ceiling_violation(
    prediction: PredictedTimeout, description: str, ceiling: Ceiling | None
) -> LatencyViolation | None:
    """Report `slow` if the predicted time exceeds `ceiling`."""
    if not ceiling or prediction.seconds <= ceiling.seconds:
        return None
    message = f"{description}: over {ceiling}, so it was not run"
    return LatencyViolation(message, (), _is_beyond_contention(prediction, ceiling.seconds))


def _is_beyond_contention(prediction: PredictedTimeout, limit_seconds: float) -> bool:
    return prediction.seconds >= compute_max_contended_seconds(limit_seconds, prediction.graph)
