"""How a time grows along a length sweep, and its extrapolation to a larger size."""

from collections.abc import Sequence
from itertools import pairwise
from math import log
from typing import NamedTuple

from ttsconform.fixtures.ops.graph import Graph
from ttsconform.suites.checks.roofline import MIN_CEILING_SECONDS, compute_max_contended_seconds

MAX_EXCESS_EXPONENT = 0.6
SUPERLINEAR_INTERVAL_COUNT = 3
NEARLY_QUADRATIC_EXPONENT = 1.8
SCHEDULER_SLICE_SECONDS = 0.01

type TimingHistory = Sequence[tuple[float, float]]  # (work, seconds), smallest first


class GrowthPoint(NamedTuple):
    """One measured point of a length sweep."""

    length: int
    work: float
    seconds: float


def compute_growth_exponent(shorter: GrowthPoint, longer: GrowthPoint) -> float:
    """Return the power of the length by which the time grew."""
    return log(longer.seconds / shorter.seconds) / log(longer.length / shorter.length)


def is_superlinear(shorter: GrowthPoint, longer: GrowthPoint) -> bool:
    """Whether the time grew faster than the work, by more than `MAX_EXCESS_EXPONENT`."""
    work_exponent = max(1.0, log(longer.work / shorter.work) / log(longer.length / shorter.length))
    return compute_growth_exponent(shorter, longer) > work_exponent + MAX_EXCESS_EXPONENT


def find_superlinear_points(points: Sequence[GrowthPoint]) -> Sequence[GrowthPoint]:
    """Return the last run of `SUPERLINEAR_INTERVAL_COUNT` superlinear intervals; empty if there is none."""
    for end in range(len(points), SUPERLINEAR_INTERVAL_COUNT, -1):
        window = points[end - SUPERLINEAR_INTERVAL_COUNT - 1 : end]
        if window[-1].seconds > MIN_CEILING_SECONDS and all(is_superlinear(*p) for p in pairwise(window)):
            return window
    return ()


def is_growth_beyond_contention(points: Sequence[GrowthPoint], graph: Graph) -> bool:
    """Whether load cannot explain superlinear `points`. Load delays only runs that outlast a time slice."""
    if not points:
        return False
    is_quadratic = all(
        compute_growth_exponent(*pair) > NEARLY_QUADRATIC_EXPONENT for pair in pairwise(points)
    )
    if is_quadratic and points[0].seconds > SCHEDULER_SLICE_SECONDS:
        return True
    linear_seconds = points[0].seconds * points[-1].work / points[0].work
    return points[-1].seconds > compute_max_contended_seconds(linear_seconds, graph)


def predict_seconds(history: TimingHistory, work: float) -> float:
    """Extrapolate the last two points of `history` to `work`, with an exponent between 1 and 3."""
    last_work, last_seconds = history[-1]
    exponent = 1.0
    if len(history) > 1 and history[-2][0] < last_work:
        previous_work, previous_seconds = history[-2]
        exponent = log(last_seconds / previous_seconds) / log(last_work / previous_work)
    return float(last_seconds * (work / last_work) ** min(max(exponent, 1.0), 3.0))
