"""The case that runs several inputs on one loaded model."""

from dataclasses import dataclass
from typing import override

from ttsconform.fixtures.native.onnx.rewrites import replace_noise_by_constant
from ttsconform.suites.checks.latency_check import find_cold_violation
from ttsconform.suites.checks.verdict import CheckResult
from ttsconform.suites.checks.workload_timing import WorkloadTiming
from ttsconform.suites.execution.backend_context import BackendContext
from ttsconform.suites.execution.latency import check_under_load
from ttsconform.suites.execution.measurements import CaseMeasurements
from ttsconform.suites.execution.timing import get_extra_timeout_seconds
from ttsconform.suites.native.onnx.case_base import OnnxCase, add_value_check
from ttsconform.suites.native.onnx.engine import select_feed
from ttsconform.suites.results.formatting import format_duration


@dataclass(eq=False, kw_only=True)
class HistoryCase(OnnxCase):
    """Every feed in turn and then the first again, in one session. Each must match a new session."""

    @override
    def execute(self, context: BackendContext, measurements: CaseMeasurements) -> None:
        feeds = self.recording.feeds
        checkers = [self.recording.get_checker(context, index) for index in range(len(feeds))]
        if any(record.worker_failure for checker in checkers for record in checker.sweep.records):
            measurements.check_results.append(
                CheckResult("worker", "not-run", "one of its nodes does not run")
            )
            return
        model = replace_noise_by_constant(self.recording.model)
        slowest = max(checkers, key=lambda checker: checker.sweep.seconds)
        workload = slowest.engine.build_model_workload(model, feeds, slowest.sweep.nodes)
        measurements.current_workload = workload
        supervisor = context.supervisor
        extra_seconds = get_extra_timeout_seconds(context, workload)
        supervisor.stop()  # so that the memory is this session's alone
        measurements.contracts = supervisor.load(workload.graph, workload.sources)
        runs = []
        timings = []
        peak_bytes = 0
        for feed_index in (*range(len(feeds)), 0):
            supervisor.write(select_feed(feed_index))
            (first_run,) = supervisor.run(extra_timeout_seconds=extra_seconds)
            runs.append((feed_index, supervisor.read()))
            peak_bytes = max(peak_bytes, supervisor.query_memory().host_bytes)
            if feed_index and not context.skips_timing:
                (second_run,) = supervisor.run(extra_timeout_seconds=extra_seconds)
                seconds = (first_run.seconds, second_run.seconds, second_run.seconds)
                timings.append(WorkloadTiming(workload, measurements.contracts, *seconds))
        expected_outputs = [checker.run_model(model=model) for checker in checkers]
        for run_index, (feed_index, outputs) in enumerate(runs):
            value_check = checkers[feed_index].check_equivalence(outputs, expected_outputs[feed_index])
            value_check.diagnosis = ""
            prefix = f"inputs {feed_index + 1}, after {run_index} other runs, differ from a new session: "
            add_value_check(measurements, value_check, prefix)
        summary = f"{len(runs)} runs in one session; its resident memory reaches {peak_bytes / 1e6:,.0f} MB"
        measurements.check_results.append(CheckResult("scenario", "pass", summary))
        if timings:
            measurements.check_results.append(_check_new_input_cost(context, timings))


def _check_new_input_cost(context: BackendContext, timings: list[WorkloadTiming]) -> CheckResult:
    """Check the first run of each later feed. Every one must be slow, so that one stall does not fail."""
    violations = [
        find_cold_violation(timing, "the first run of new inputs", is_new_shape=True) for timing in timings
    ]
    if all(violations):
        return check_under_load(context, [violation for violation in violations if violation][:1])
    extra_seconds = max(0, *(timing.cold_seconds - timing.warm_seconds for timing in timings))
    return CheckResult("latency", "pass", f"new inputs cost up to {format_duration(extra_seconds)} more")
