"""What the execution of one case on one backend recorded."""

from dataclasses import dataclass, field

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.precision import Contract
from ttsconform.runners.isolation.process import WorkerFailure
from ttsconform.suites.cases.workload import Workload
from ttsconform.suites.checks.timeout_prediction import PredictedTimeout
from ttsconform.suites.checks.value_check import ValueCheckResult
from ttsconform.suites.checks.verdict import CheckResult
from ttsconform.suites.checks.workload_timing import WorkloadTiming


@dataclass
class CaseMeasurements:
    """`check_results` alone determines the verdict, and only grows. The other fields are its evidence."""

    current_workload: Workload  # the last one sent to the worker
    check_results: list[CheckResult] = field(default_factory=list)
    timings: list[WorkloadTiming] = field(default_factory=list)  # of the workloads that ran
    contracts: list[Contract] = field(default_factory=list)  # those that the values were checked against
    value_check: ValueCheckResult | None = None  # the one closest to its bound
    audio_outputs: dict[str, Array] = field(default_factory=dict)
    audio_tracks: tuple[Array, Array] | None = None  # of a native graph: the reference's and the backend's
    worker_failure: WorkerFailure | None = None
    predicted_timeout: PredictedTimeout | None = None  # why the next workload was not run
    diagnosis: str = ""  # of a failure that has no value check, such as a crash
    was_busy: bool = False

    @property
    def has_failure(self) -> bool:
        return any(result.verdict != "pass" for result in self.check_results)
