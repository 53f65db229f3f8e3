"""The base class of the cases that replay an engine's own graph."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import override

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.graph import Graph
from ttsconform.fixtures.ops.oracle import ExpectedValue
from ttsconform.fixtures.ops.precision import Contract
from ttsconform.runners.backends import Backend
from ttsconform.suites.cases.case_types import Case
from ttsconform.suites.cases.workload import Workload
from ttsconform.suites.checks.value_check import ValueCheckResult
from ttsconform.suites.execution.backend_context import BackendContext
from ttsconform.suites.execution.measurements import CaseMeasurements


@dataclass(eq=False, kw_only=True)
class NativeCase(Case, ABC):
    """One node or one whole graph of a user's program.

    It is loaded, timed and supervised like any other case. A subclass supplies what a schema would.
    """

    kind: str = "native"
    has_true_widths: bool = True

    @override
    def is_offered_by(self, backend: Backend) -> bool:
        native = self.manifest.native
        return native is not None and native.format in backend.native_formats

    @abstractmethod
    def compute_expected_outputs(
        self, workload: Workload, contracts: Sequence[Contract]
    ) -> dict[str, ExpectedValue]:
        """Return the value and the error bound of each output, as a reproduction script checks them."""

    @abstractmethod
    def check_outputs(
        self,
        context: BackendContext,
        workload: Workload,
        contracts: Sequence[Contract],
        outputs: Mapping[str, Array],
    ) -> ValueCheckResult:
        """Check the `outputs` of one run. It may load other graphs through `context`."""

    def list_size_ramps(self, workload: Workload) -> list[list[Graph]]:
        """Return, for each heavy node, one-node graphs from a safe size up to that node's own."""
        return []

    def locate_fault(self, context: BackendContext, measurements: CaseMeasurements) -> None:
        """Add the cause to the diagnosis of a whole graph that was wrong, crashed or failed to load."""


@dataclass(eq=False, kw_only=True)
class SelfExecutingCase(NativeCase):
    """A native case whose graphs depend on the backend's own values. `workloads` only describes it."""

    @abstractmethod
    def execute(self, context: BackendContext, measurements: CaseMeasurements) -> None:
        """Run the case, and add its check results and timings to `measurements`."""
