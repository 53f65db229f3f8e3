"""The base class of the ONNX cases."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import override

from ttsconform.fixtures.errors import InputError
from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.oracle import ExpectedValue
from ttsconform.fixtures.ops.precision import Contract
from ttsconform.suites.cases.workload import Workload
from ttsconform.suites.checks.value_check import ValueCheckResult
from ttsconform.suites.checks.verdict import CheckResult
from ttsconform.suites.execution.backend_context import BackendContext
from ttsconform.suites.execution.measurements import CaseMeasurements
from ttsconform.suites.execution.native_case import SelfExecutingCase
from ttsconform.suites.native.onnx.recording import OnnxRecording


@dataclass(eq=False, kw_only=True)
class OnnxCase(SelfExecutingCase):
    """A check of the model in `recording`."""

    recording: OnnxRecording

    @override
    def compute_expected_outputs(
        self, workload: Workload, contracts: Sequence[Contract]
    ) -> dict[str, ExpectedValue]:
        raise InputError(f"{self.id} has no stand-alone script: share the golden and its replay command")

    @override
    def check_outputs(
        self,
        context: BackendContext,
        workload: Workload,
        contracts: Sequence[Contract],
        outputs: Mapping[str, Array],
    ) -> ValueCheckResult:
        raise NotImplementedError(f"{self.id} has no timed runs")

    def describe_feed(self, feed_index: int) -> str:
        """Return a prefix that identifies a feed in a message, if there are several."""
        return f"inputs {feed_index + 1}: " if len(self.recording.feeds) > 1 else ""


def add_value_check(measurements: CaseMeasurements, value_check: ValueCheckResult, prefix: str = "") -> None:
    """Append the result of `value_check`. A pass reports its `diagnosis` as the message."""
    if value_check.is_worse_than(measurements.value_check):
        measurements.value_check = value_check
    if value_check.problem:
        measurements.check_results.append(value_check.to_check_result(prefix))
    else:
        measurements.check_results.append(CheckResult("values", "pass", value_check.diagnosis))
        value_check.diagnosis = ""
