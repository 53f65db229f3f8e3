"""The interface through which a scenario's script loads, runs and checks graphs on a backend."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.precision import Contract
from ttsconform.fixtures.ops.sources import Source
from ttsconform.suites.cases.case_types import Case
from ttsconform.suites.cases.workload import Workload
from ttsconform.suites.checks.value_check import (
    ValueCheckResult,
    check_op_output,
    check_output_shape,
    check_stage_outputs,
)
from ttsconform.suites.checks.workload_timing import WorkloadTiming
from ttsconform.suites.execution.backend_context import BackendContext
from ttsconform.suites.execution.timing import time_first_checked_run, time_warm_runs
from ttsconform.suites.results.schema import Verdict

TIMEOUT_COLD_FACTOR = 10
MAX_UNSAMPLED_ELEMENT_COUNT = 300_000

type Outputs = dict[str, Array]
type ScenarioScript = Callable[["ScenarioSession", Sequence[Workload]], None]


@dataclass(eq=False, kw_only=True)
class ScenarioCase(Case):
    """A sequence of calls. Its `script` receives a session and the case's workloads."""

    script: ScenarioScript


class ScenarioFailure(Exception):
    """Ends a scenario's script with `verdict`."""

    def __init__(self, verdict: Verdict, message: str) -> None:
        super().__init__(message)
        self.verdict = verdict


class ScenarioSession:
    """One execution of a scenario on one backend."""

    loaded_timing: WorkloadTiming

    def __init__(self, context: BackendContext, case: Case) -> None:
        self.context = context
        self.case = case
        self.current_workload = case.workloads[0]  # with the latest inputs; a failure refers to it
        self.timings: list[WorkloadTiming] = []  # to check against the latency ceilings
        self.value_check: ValueCheckResult | None = None  # the one closest to its bound
        self.contracts: dict[Contract, None] = {}  # all that were in force, in order
        self.pass_message = ""
        self.layer_errors: list[tuple[str, float]] = []

    def load_and_run(self, workload: Workload) -> Outputs:
        """Replace the loaded graph by `workload`, and run it once."""
        self.current_workload = replace(workload, mode=self.case.mode) if self.case.mode else workload
        self.loaded_timing = time_first_checked_run(self.context, self.current_workload)
        self.contracts.update(dict.fromkeys(self.loaded_timing.contracts))
        return self._read_outputs()

    def run_again(self, inputs: Mapping[str, Source] | None = None) -> Outputs:
        """Write `inputs`, if any, and run the loaded graph once more."""
        if inputs:
            sources = {**self.current_workload.explicit_sources, **inputs}
            self.current_workload = replace(
                self.current_workload, explicit_sources=sources, load_exact_outputs=None
            )
            self.context.supervisor.write(inputs)
        extra_seconds = TIMEOUT_COLD_FACTOR * self.loaded_timing.cold_seconds
        self.context.supervisor.run(extra_timeout_seconds=extra_seconds)
        return self._read_outputs()

    def run_other_workload(self, workload: Workload, label: str) -> None:
        """Run and check `workload` while the loaded graph stays on the device."""
        supervisor = self.context.supervisor
        previous_workload = self.current_workload
        self.current_workload = workload
        supervisor.load(workload.graph, workload.sources, self.case.mode, keep_loaded=True)
        supervisor.run()
        contracts = self.context.contract_probe.detect_contracts(workload.graph, self.case.mode)
        self.check_outputs(self._read_outputs(), label, workload, contracts)
        supervisor.resume()
        self.current_workload = previous_workload

    def time_loaded_workload(self) -> WorkloadTiming:
        """Time the loaded graph as a point of a length sweep, to which the usual ceilings apply."""
        time_warm_runs(self.context, self.loaded_timing)
        self.timings.append(self.loaded_timing)
        return self.loaded_timing

    def check_outputs(
        self,
        outputs: Outputs,
        label: str,
        expected_workload: Workload | None = None,
        contracts: Sequence[Contract] = (),
    ) -> None:
        """Raise ScenarioFailure unless `outputs` are those of `expected_workload` (default: the current).

        `label` names the step of the script in the message.
        """
        workload = expected_workload or self.current_workload
        contracts = contracts or self.loaded_timing.contracts
        if self.case.op:
            (actual,) = outputs.values()
            sampled = actual.size > MAX_UNSAMPLED_ELEMENT_COUNT
            value_check = check_op_output(workload, contracts[0], actual, sampled=sampled)
        else:
            value_check = check_stage_outputs(workload, contracts, outputs, self.case.output_kinds)
        self._record_value_check(value_check, label)

    def _record_value_check(self, value_check: ValueCheckResult, label: str) -> None:
        if value_check.is_worse_than(self.value_check):
            self.value_check = value_check
        if value_check.problem:
            if label:
                value_check.problem = f"{label}, {value_check.problem}"
            raise ScenarioFailure("wrong", value_check.problem)

    def _read_outputs(self) -> Outputs:
        """Read the outputs and check their shapes, before a script slices or concatenates them."""
        outputs = self.context.supervisor.read()
        for name, actual in outputs.items():
            if shape_failure := check_output_shape(actual, self.current_workload.graph.specs[name].shape):
                self._record_value_check(shape_failure, f"at {name}")
        return outputs


def check_each_workload(session: ScenarioSession, workloads: Sequence[Workload]) -> None:
    """Run each workload once, and check its values."""
    for workload in workloads:
        session.check_outputs(session.load_and_run(workload), workload.label)
