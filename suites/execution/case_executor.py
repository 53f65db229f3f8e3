"""Runs a case on a backend, at each size that is safe, and records its check results."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.graph import Graph
from ttsconform.runners.isolation.process import WorkerFailure
from ttsconform.suites.cases.case_types import Case
from ttsconform.suites.cases.ramp_steps import has_size_ramp, list_ramp_steps
from ttsconform.suites.cases.tiers import Tier
from ttsconform.suites.cases.workload import Workload, compute_signature
from ttsconform.suites.checks.latency_check import LatencyLimits, LatencyViolation, find_submission_violation
from ttsconform.suites.checks.memory_check import has_small_activations
from ttsconform.suites.checks.timeout_prediction import (
    PredictedTimeout,
    describe_prediction,
    find_predicted_ceiling_violation,
    find_watchdog_violation,
)
from ttsconform.suites.checks.value_check import ValueCheckResult, check_case_outputs
from ttsconform.suites.checks.verdict import CheckResult
from ttsconform.suites.checks.workload_timing import WorkloadTiming, format_length
from ttsconform.suites.execution.backend_context import BackendContext
from ttsconform.suites.execution.fault_localization import locate_failing_node, measure_layer_errors
from ttsconform.suites.execution.latency import check_under_load, confirm_latency
from ttsconform.suites.execution.length_sweep import (
    EXTENDED_BUDGET_FACTOR,
    is_within_time_budget,
    predict_next_timeout,
)
from ttsconform.suites.execution.measurements import CaseMeasurements
from ttsconform.suites.execution.native_case import NativeCase, SelfExecutingCase
from ttsconform.suites.execution.scenario_session import ScenarioCase, ScenarioFailure, ScenarioSession
from ttsconform.suites.execution.size_ramp import ramp_up_workload
from ttsconform.suites.execution.timing import time_first_checked_run, time_warm_runs

HANG_VERDICTS = ("hang", "device-lost")
MAX_OP_HANG_COUNT = 2  # a desktop survives only a few GPU resets, and each hang costs a timeout
# With no watchdog, an op runs if it is predicted to take under the larger of these two.
MAX_PREDICTED_SECONDS = 1.0
MAX_PREDICTED_CEILINGS = 2


class CaseExecutor:
    """Executes cases on one backend, and remembers which ops are unsafe there."""

    def __init__(self, context: BackendContext, tier: Tier) -> None:
        self.context = context
        self.tier = tier
        self._measurements: dict[Case, CaseMeasurements] = {}
        self._predicted_timeouts: dict[bytes, PredictedTimeout | None] = {}  # by signature
        self._hang_counts: Counter[str] = Counter()

    def execute_case(self, case: Case) -> CaseMeasurements:
        """Run `case` and check its values. A second call returns the first one's measurements."""
        if case in self._measurements:
            return self._measurements[case]
        measurements = CaseMeasurements(case.workloads[0])
        self._measurements[case] = measurements
        try:
            self.context.get_rates()  # calibration replaces the loaded graph, so it comes first
            self.context.start_load_window()
            self._reject_hanging_ops(case)
            if isinstance(case, ScenarioCase):
                self._run_scenario(case, measurements)
            elif isinstance(case, SelfExecutingCase):
                case.execute(self.context, measurements)
            else:
                self._run_sweep(case, measurements)
            measurements.was_busy = bool(measurements.timings) and self.context.was_busy()
            if not measurements.has_failure:
                self._check_timed_runs(case, measurements)
            if measurements.predicted_timeout:
                self._check_predicted_timeout(case, measurements.predicted_timeout, measurements)
        except WorkerFailure as failure:
            self._record_worker_failure(case, failure, measurements)
        if isinstance(case, NativeCase) and not case.op and measurements.has_failure:
            self._locate_native_fault(case, measurements)
        for timing in measurements.timings:
            timing.unchecked_outputs.clear()  # of a case that has already failed
        return measurements

    def check_latency(self, case: Case, measurements: CaseMeasurements, limits: LatencyLimits) -> None:
        """Check the times of an executed `case` against `limits`, and append the result."""
        try:
            measurements.check_results.append(
                confirm_latency(self.context, case, measurements.timings, limits)
            )
            self._check_timed_runs(case, measurements)
        except WorkerFailure as failure:
            self._record_worker_failure(case, failure, measurements)

    def _count_hangs(self, op: str) -> int:
        calibration_failure = self.context.calibrator.failures.get(op)
        if calibration_failure and calibration_failure.verdict in HANG_VERDICTS:
            return self._hang_counts[op] + 1
        return self._hang_counts[op]

    def _reject_hanging_ops(self, case: Case) -> None:
        workloads = case.workloads if isinstance(case, ScenarioCase) else case.workloads[:1]
        max_hang_count = MAX_OP_HANG_COUNT if case.op else 1
        for op in {node.op for workload in workloads for node in workload.graph.nodes}:
            if self._count_hangs(op) >= max_hang_count:
                message = (
                    f"not run: {op} caused {self._count_hangs(op)} hangs on {self.context.backend.name} "
                    f"(limit: {max_hang_count})"
                )
                raise WorkerFailure("not-run", message)

    def _record_worker_failure(
        self, case: Case, failure: WorkerFailure, measurements: CaseMeasurements
    ) -> None:
        measurements.worker_failure = failure.with_traceback(None)
        measurements.was_busy = bool(measurements.timings) and self.context.was_busy()
        if case.op and failure.verdict in HANG_VERDICTS:
            self._hang_counts[case.op] += 1
        workload = measurements.current_workload
        verdict = failure.verdict
        details = [str(failure), format_length(case, workload).strip(), workload.label]
        # Running out of memory is a fault if an earlier size ran, and this one is small too.
        has_run_before = measurements.value_check is not None and not measurements.has_failure
        if verdict == "too-large" and has_run_before and has_small_activations(workload.graph):
            verdict = "crash"
            details.append(f"for only {workload.graph.tensor_bytes / 1e6:,.1f} MB of tensors")
        if not case.op and failure.node_index is not None:
            node = workload.graph.nodes[failure.node_index]
            details.append(f"in {node.output} ({node.op})")
        measurements.check_results.append(CheckResult("worker", verdict, ", ".join(filter(None, details))))

    def _run_scenario(self, case: ScenarioCase, measurements: CaseMeasurements) -> None:
        if not all(self._is_safe_to_run(case, workload, measurements) for workload in case.workloads):
            return
        session = ScenarioSession(self.context, case)
        try:
            case.script(session, case.workloads)
            measurements.check_results.append(CheckResult("scenario", "pass", session.pass_message))
        except ScenarioFailure as failure:
            is_ignored = self.context.skips_timing and failure.verdict in ("slow", "noisy")
            if not is_ignored and not (session.value_check and session.value_check.problem):
                measurements.check_results.append(CheckResult("scenario", failure.verdict, str(failure)))
        finally:
            measurements.current_workload = session.current_workload
            measurements.timings = session.timings
            measurements.value_check = session.value_check
            measurements.contracts = list(session.contracts)
        if session.value_check:
            if not case.op:
                session.value_check.layer_errors = session.layer_errors
            self._record_value_check(case, session.value_check, measurements)

    def _run_sweep(self, case: Case, measurements: CaseMeasurements) -> None:
        timings = measurements.timings
        for workload in case.workloads:
            if timings:
                measurements.predicted_timeout = predict_next_timeout(self.context, case, timings, workload)
                if measurements.predicted_timeout:
                    return
                if not is_within_time_budget(self.context, self.tier, case, timings, workload):
                    return
            measurements.current_workload = workload
            # An op's later lengths are predicted from its earlier ones; a stage's need their own ramps.
            needs_size_ramp = not timings or not case.op
            if needs_size_ramp and not self._is_safe_to_run(case, workload, measurements):
                return
            value_check = self._run_workload(case, workload, measurements)
            self._record_value_check(case, value_check, measurements)
            if value_check.problem:
                return
            if not case.op and case.weight_type == "f32" and not isinstance(case, NativeCase):
                measure_layer_errors(self.context, workload, value_check)

    def _run_workload(
        self, case: Case, workload: Workload, measurements: CaseMeasurements
    ) -> ValueCheckResult:
        timing = time_first_checked_run(self.context, workload)
        outputs = self.context.supervisor.read()
        time_warm_runs(self.context, timing)
        measurements.timings.append(timing)
        measurements.contracts = timing.contracts
        measurements.audio_outputs = {
            name: outputs[name] for name, kind in case.output_kinds.items() if kind == "audio"
        }
        value_check = self._check_outputs(case, timing, outputs)
        if value_check.problem:
            return value_check
        return self._find_wrong_timed_run(case, timing) or value_check

    def _find_wrong_timed_run(self, case: Case, timing: WorkloadTiming) -> ValueCheckResult | None:
        """Check the timed runs that differ from the first. A correct engine may be nondeterministic."""
        while timing.unchecked_outputs:
            value_check = self._check_outputs(case, timing, timing.unchecked_outputs.pop())
            if value_check.problem:
                value_check.problem = f"right at first, but on a later run {value_check.problem}"
                return value_check
        return None

    def _check_timed_runs(self, case: Case, measurements: CaseMeasurements) -> None:
        """Check the values and the longest submission of every timed run so far."""
        for timing in measurements.timings:
            if value_check := self._find_wrong_timed_run(case, timing):
                measurements.value_check = value_check
                measurements.check_results.append(value_check.to_check_result())
        if violation := find_submission_violation(case, measurements.timings, self.context.watchdog_seconds):
            self._record_watchdog_violation(violation, measurements)

    def _record_watchdog_violation(self, violation: LatencyViolation, measurements: CaseMeasurements) -> None:
        if self.context.description.kind == "gpu":  # a desktop resets its GPU whatever else is running
            violation = violation._replace(is_beyond_contention=True)
        measurements.check_results.append(check_under_load(self.context, [violation]))

    def _check_outputs(
        self, case: Case, timing: WorkloadTiming, outputs: dict[str, Array]
    ) -> ValueCheckResult:
        if isinstance(case, NativeCase):
            return case.check_outputs(self.context, timing.workload, timing.contracts, outputs)
        return check_case_outputs(case, timing.workload, timing.contracts, outputs)

    def _locate_native_fault(self, case: NativeCase, measurements: CaseMeasurements) -> None:
        try:
            case.locate_fault(self.context, measurements)
        except WorkerFailure as failure:
            measurements.check_results.append(CheckResult("worker", failure.verdict, str(failure)))

    def _record_value_check(
        self, case: Case, value_check: ValueCheckResult, measurements: CaseMeasurements
    ) -> None:
        if value_check.is_worse_than(measurements.value_check):
            measurements.value_check = value_check
        try:
            if value_check.problem and not case.op and not isinstance(case, NativeCase):
                locate_failing_node(self.context, measurements.current_workload, value_check)
        finally:
            timings = measurements.timings
            length = format_length(case, timings[-1].workload).strip() if timings else ""
            measurements.check_results.append(value_check.to_check_result(f"{length}, " if length else ""))

    def _is_safe_to_run(self, case: Case, workload: Workload, measurements: CaseMeasurements) -> bool:
        """Ramp up each heavy node of `workload`, and record the first predicted timeout."""
        for graph, list_steps in _list_size_ramps(case, workload):
            if prediction := self._predict_timeout(case, graph, list_steps):
                if not isinstance(case, ScenarioCase | NativeCase):  # report the sweep's largest size
                    graph = case.workloads[-1].graph.extract_node(graph.nodes[0])
                measurements.predicted_timeout = prediction._replace(graph=graph)
                return False
        return True

    def _predict_timeout(
        self, case: Case, graph: Graph, list_steps: Callable[[], list[Graph]]
    ) -> PredictedTimeout | None:
        signature = compute_signature(graph)
        if signature not in self._predicted_timeouts:
            steps = list_steps()
            limit_seconds = self._get_max_predicted_seconds(case, graph)
            try:
                prediction = ramp_up_workload(self.context, steps, limit_seconds)
                if prediction:  # confirm it: one slow measurement must not exclude a case
                    prediction = ramp_up_workload(self.context, steps, limit_seconds)
            except WorkerFailure as failure:
                if failure.verdict not in ("unsupported", "fallback"):
                    failure.node_index = None  # it indexes the ramp's graph, not the case's
                raise
            self._predicted_timeouts[signature] = prediction
        return self._predicted_timeouts[signature]

    def _get_max_predicted_seconds(self, case: Case, graph: Graph) -> float:
        if self.context.watchdog_seconds:
            return self.context.watchdog_seconds
        limits = [MAX_PREDICTED_SECONDS]
        if isinstance(case, ScenarioCase):
            limits.append(EXTENDED_BUDGET_FACTOR * self.tier.max_point_seconds)
        if ceiling := self.context.get_ceiling(graph, case.has_true_widths):
            limits.append(MAX_PREDICTED_CEILINGS * ceiling.seconds)
        return max(limits)

    def _check_predicted_timeout(
        self, case: Case, prediction: PredictedTimeout, measurements: CaseMeasurements
    ) -> None:
        context = self.context
        timings = measurements.timings
        is_scenario = isinstance(case, ScenarioCase)
        description = describe_prediction(case, prediction, is_sweep=not is_scenario)
        violation = find_watchdog_violation(case, prediction, description, timings, context.watchdog_seconds)
        if not violation and timings:
            return  # the lengths that ran are checked against their own ceilings
        if not (
            violation or is_scenario or context.skips_timing
        ):  # no engine is tuned for a scenario's shapes
            ceiling = context.get_ceiling(prediction.graph, case.has_true_widths)
            violation = find_predicted_ceiling_violation(prediction, description, ceiling)
        if not violation:
            message = f"{description}: too long to run safely"
            measurements.check_results.append(CheckResult("latency", "too-large", message))
            return
        self._record_watchdog_violation(violation, measurements)


def _list_size_ramps(case: Case, workload: Workload) -> Iterator[tuple[Graph, Callable[[], list[Graph]]]]:
    """Yield each heavy node's graph, with a function that lists the steps of its ramp."""
    if isinstance(case, NativeCase):
        for steps in case.list_size_ramps(workload):
            yield steps[-1], steps.copy
        return
    for node in filter(has_size_ramp, workload.graph.nodes):
        graph = workload.graph.extract_node(node)
        yield graph, partial(list_ramp_steps, graph)
