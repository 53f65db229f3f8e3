"""The measured times of one workload."""

from dataclasses import dataclass, field

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.precision import Contract
from ttsconform.suites.cases.case_types import Case
from ttsconform.suites.cases.workload import Workload, estimate_work
from ttsconform.suites.checks.growth import GrowthPoint


@dataclass(eq=False)
class WorkloadTiming:
    """The best times so far. Noise only adds time, so each new measurement can only lower them."""

    workload: Workload
    contracts: list[Contract]
    cold_seconds: float
    warm_seconds: float
    submission_seconds: float  # the longest uninterrupted use of the device
    peak_bytes: int = 0  # the host memory that loading and the first run added; 0 if unknown
    worst_submission_seconds: float = 0.0  # the same, in the worst warm run instead of the best
    unchecked_outputs: list[dict[str, Array]] = field(default_factory=list)  # of timed runs that may differ

    @property
    def growth_point(self) -> GrowthPoint:
        return GrowthPoint(self.workload.length, estimate_work(self.workload.graph), self.warm_seconds)


def format_length(case: Case, workload: Workload) -> str:
    """Return a phrase such as " at 7 frames"; empty if `case` has one length."""
    if len(case.workloads) > 1 and workload.length:
        return f" at {workload.length:,} {case.length_unit}"
    return ""
