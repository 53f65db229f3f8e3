"""The case that checks every node of one op type."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import override

import onnx

from ttsconform.fixtures.native.onnx.model import OnnxModel
from ttsconform.fixtures.native.onnx.payload import decode_payload
from ttsconform.fixtures.native.onnx.segments import SegmentCursor
from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.graph import Graph
from ttsconform.fixtures.ops.precision import Contract
from ttsconform.suites.cases.workload import Workload, estimate_work
from ttsconform.suites.checks.value_check import ValueCheckResult
from ttsconform.suites.checks.verdict import CheckResult, determine_verdict
from ttsconform.suites.execution.backend_context import BackendContext
from ttsconform.suites.execution.measurements import CaseMeasurements
from ttsconform.suites.execution.timing import time_first_run, time_warm_runs
from ttsconform.suites.native.onnx.case_base import OnnxCase
from ttsconform.suites.native.onnx.node_check import check_node, merge_value_checks
from ttsconform.suites.native.onnx.node_sweep import NodeRecord, SweepResult
from ttsconform.suites.native.onnx.optimizer_search import format_names
from ttsconform.suites.results.formatting import format_duration

MIN_TIME_FRACTION = 0.05  # a node with a smaller part of the model's time is not held to a ceiling


@dataclass(eq=False, kw_only=True)
class OpTypeCase(OnnxCase):
    """All nodes of the op type `op`, on every feed. The node with the most work is timed."""

    @override
    def execute(self, context: BackendContext, measurements: CaseMeasurements) -> None:
        sweeps = [
            self.recording.get_checker(context, index).sweep for index in range(len(self.recording.feeds))
        ]
        all_records = []
        for feed_index, sweep in enumerate(sweeps):
            records = [record for record in sweep.records if record.summary.op == self.op]
            measurements.check_results += _list_check_results(records, self.describe_feed(feed_index))
            all_records += records
        _add_evidence(measurements, all_records)
        timed_sweeps = [sweep for sweep in sweeps if self.op in sweep.heaviest_workloads]
        if timed_sweeps and not measurements.has_failure:
            self._time_heaviest_node(context, measurements, timed_sweeps)

    @override
    def check_outputs(
        self,
        context: BackendContext,
        workload: Workload,
        contracts: Sequence[Contract],
        outputs: Mapping[str, Array],
    ) -> ValueCheckResult:
        payload = decode_payload(workload.graph.native_payload)
        model = OnnxModel(onnx.ModelProto.FromString(payload.model), Path(payload.data_directory))
        call = SegmentCursor(model, payload.load_feed(0)).get_call()
        return check_node(call, [outputs.get(name) for name in call.node.output], contracts[0])

    def _time_heaviest_node(
        self, context: BackendContext, measurements: CaseMeasurements, sweeps: Sequence[SweepResult]
    ) -> None:
        op = str(self.op)
        sweep = max(sweeps, key=lambda each: estimate_work(each.heaviest_workloads[op][1].graph))
        node_name, workload = sweep.heaviest_workloads[op]
        timing = time_first_run(context, workload)
        if timing.warm_seconds >= MIN_TIME_FRACTION * sweep.seconds:
            time_warm_runs(context, timing)
        if timing.warm_seconds >= MIN_TIME_FRACTION * sweep.seconds or timing.unchecked_outputs:
            measurements.timings.append(timing)
        measurements.diagnosis = (
            f"the largest node, {node_name}, takes {format_duration(timing.warm_seconds)}, "
            f"and all nodes {format_duration(sweep.seconds)}"
        )


def _list_check_results(records: Sequence[NodeRecord], prefix: str) -> list[CheckResult]:
    """Return one result for each verdict among `records`, which names the nodes that have it."""
    results = []
    for verdict in dict.fromkeys(record.result.verdict for record in records):
        first, *others = (record for record in records if record.result.verdict == verdict)
        message = "" if verdict == "pass" else f"{prefix}{first.name}: {first.result.message}"
        if message and others:
            message += f". Likewise {format_names([record.name for record in others])}"
        results.append(first.result._replace(message=message))
    return results


def _add_evidence(measurements: CaseMeasurements, records: Sequence[NodeRecord]) -> None:
    """Show the figures and the shapes of the worst of `records`."""
    verdict, _ = determine_verdict(measurements.check_results)
    worst = max(
        records,
        key=lambda record: (
            record.result.verdict == verdict,
            record.value_check.accuracy.worst if record.value_check else 0,
        ),
    )
    measurements.current_workload = Workload(Graph({}, {}, (worst.summary,), (worst.summary.output,), "onnx"))
    measurements.contracts = [record.contract for record in records]
    measurements.worker_failure = worst.worker_failure
    if value_checks := [record.value_check for record in records if record.value_check]:
        measurements.value_check = merge_value_checks(value_checks)
