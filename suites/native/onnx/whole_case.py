"""The case that runs the file as the engine does by default."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import override

import numpy as np
from onnx import TensorProto

from ttsconform.fixtures.native.onnx.nodes import RANDOM_OPS, walk_nodes
from ttsconform.fixtures.native.onnx.payload import CPU_NODES_OUTPUT, decode_report
from ttsconform.fixtures.native.onnx.segments import MAX_SHAPE_TENSOR_SIZE
from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.precision import Contract
from ttsconform.runners.isolation.process import WorkerFailure
from ttsconform.suites.cases.workload import Workload
from ttsconform.suites.checks.tolerance import NON_FINITE_ERROR
from ttsconform.suites.checks.value_check import ValueCheckResult
from ttsconform.suites.checks.verdict import CheckResult
from ttsconform.suites.execution.backend_context import BackendContext
from ttsconform.suites.execution.measurements import CaseMeasurements
from ttsconform.suites.execution.timing import time_first_run, time_warm_runs
from ttsconform.suites.native.onnx.case_base import OnnxCase, add_value_check
from ttsconform.suites.native.onnx.engine import Outputs
from ttsconform.suites.native.onnx.graph_check import GraphChecker, extract_audio_tracks
from ttsconform.suites.native.onnx.nan_search import find_non_finite_origin
from ttsconform.suites.native.onnx.node_sweep import SweepResult
from ttsconform.suites.native.onnx.optimizer_search import find_failing_optimizer, format_names
from ttsconform.suites.native.onnx.precision_advice import advise_on_non_finite, has_finite_values
from ttsconform.suites.native.onnx.tensor_trace import NonFiniteOrigin
from ttsconform.suites.results.schema import FAILING_VERDICTS, Accuracy


@dataclass(eq=False, kw_only=True)
class WholeGraphCase(OnnxCase):
    """The whole model on the feed at `feed_index`, with fusion, memory reuse and graph optimizers."""

    feed_index: int

    @override
    def execute(self, context: BackendContext, measurements: CaseMeasurements) -> None:
        checker = self.recording.get_checker(context, self.feed_index)
        sweep = checker.sweep
        measurements.check_results += sweep.segment_failures
        measurements.contracts = [record.contract for record in sweep.records]
        for record in sweep.records:
            if record.worker_failure and record.result.verdict in FAILING_VERDICTS:
                message = f"its node {record} fails alone: {record.result.message}"
                measurements.check_results.append(record.result._replace(message=message))
                return
        workload = checker.engine.build_model_workload(
            checker.model, [checker.feed], sweep.nodes, report_names=[CPU_NODES_OUTPUT]
        )
        measurements.current_workload = workload
        try:
            timing = time_first_run(context, workload)
            outputs = context.supervisor.read()
        except WorkerFailure as failure:
            # A search would repeat a hang, and each one may reset the GPU.
            if failure.verdict in ("crash", "unsupported") and _has_only_passes(sweep):
                measurements.diagnosis = find_failing_optimizer(checker)
            raise
        if not context.skips_timing:
            time_warm_runs(context, timing)
            measurements.timings.append(timing)
        _check_fallback(checker, decode_report(outputs.pop(CPU_NODES_OUTPUT)), measurements)
        measurements.audio_tracks = extract_audio_tracks(sweep.outputs, outputs)
        if value_check := self._check_first_run(checker, outputs, measurements):
            value_check.layer_errors = _list_node_errors(sweep)
            add_value_check(measurements, value_check)

    @override
    def check_outputs(
        self,
        context: BackendContext,
        workload: Workload,
        contracts: Sequence[Contract],
        outputs: Mapping[str, Array],
    ) -> ValueCheckResult:
        checker = self.recording.get_checker(context, self.feed_index)
        tensors = {name: outputs[name] for name in checker.model.output_names}
        if not has_finite_values(tensors):
            return _build_failure("the outputs hold NaN or infinity")
        if any(node.op_type in RANDOM_OPS for node in walk_nodes(checker.model.proto.graph)):
            return ValueCheckResult(Accuracy(0.0, 0.0, 0))  # a later run draws other noise
        return checker.check_equivalence(tensors, checker.run_model())

    def _check_first_run(
        self, checker: GraphChecker, outputs: Outputs, measurements: CaseMeasurements
    ) -> ValueCheckResult | None:
        sweep = checker.sweep
        for record in sweep.records:
            if record.value_check and record.value_check.problem:
                problem = f"its node {record} is wrong: {record.value_check.problem}"
                return ValueCheckResult(record.value_check.accuracy, problem, failing_op=record.summary.op)
        if not has_finite_values(outputs):
            return _explain_non_finite(checker, outputs)
        unchecked_names = [str(record) for record in sweep.records if record.result.verdict != "pass"]
        if unchecked_names:
            message = f"its reference is incomplete without {format_names(unchecked_names)}"
            measurements.check_results.append(CheckResult("worker", "not-run", message))
        if not sweep.outputs or any(record.worker_failure for record in sweep.records):
            return None
        if origins := [sweep.trace.origins[name] for name in outputs if name in sweep.trace.origins]:
            message = (
                "its outputs are finite only because the engine keeps more precision than the file declares, "
                f"so it has no reference. Alone, in {origins[0].node.name}, {origins[0].description}"
            )
            measurements.check_results.append(CheckResult("worker", "not-run", message))
            return None
        value_check = checker.check_outputs(outputs)
        if value_check.problem:
            value_check.diagnosis = find_failing_optimizer(checker)
        return value_check


def _has_only_passes(sweep: SweepResult) -> bool:
    return all(record.result.verdict == "pass" for record in sweep.records)


def _build_failure(problem: str) -> ValueCheckResult:
    return ValueCheckResult(Accuracy(NON_FINITE_ERROR, NON_FINITE_ERROR, checked_count=0), problem)


def _explain_non_finite(checker: GraphChecker, outputs: Outputs) -> ValueCheckResult:
    name, value = next(
        (name, value) for name, value in outputs.items() if not has_finite_values({name: value})
    )
    problem = f"{(~np.isfinite(value)).sum():,} of the {value.size:,} values of {name} are NaN or infinite"
    origin = checker.sweep.trace.origins.get(name)
    has_f16_tensors = TensorProto.FLOAT16 in checker.sweep.trace.element_types.values()
    if not origin and has_f16_tensors and name in checker.model.producers:
        description = "it is finite when the nodes run alone"
        origin = NonFiniteOrigin(find_non_finite_origin(checker, name), description, is_nan=True)
    if not origin:
        value_check = _build_failure(f"{problem}, but not when its nodes run alone")
        value_check.diagnosis = find_failing_optimizer(checker) if checker.sweep.outputs else ""
        return value_check
    node = origin.node
    value_check = _build_failure(f"{problem}, from {node.name} ({node.op_type}) on: {origin.description}")
    value_check.failing_op = node.op_type
    value_check.diagnosis = advise_on_non_finite(checker, node.name)
    if not value_check.diagnosis and name not in checker.sweep.trace.origins and checker.sweep.outputs:
        value_check.diagnosis = find_failing_optimizer(checker)
    return value_check


def _check_fallback(
    checker: GraphChecker, cpu_names: list[str] | None, measurements: CaseMeasurements
) -> None:
    """Report the nodes on the CPU, other than the shape arithmetic that a provider puts there by design."""
    if cpu_names is None:
        message = "this release does not report which nodes fall back to the CPU"
        measurements.check_results.append(CheckResult("worker", "not-run", message))
        return
    summaries = checker.sweep.trace.summaries
    shape_node_names = {
        node.name
        for node, input_names in zip(checker.model.nodes, checker.model.consumed_names, strict=True)
        if all(
            prod(summaries[name].shape) <= MAX_SHAPE_TENSOR_SIZE
            for name in (*node.output, *(() if node.op_type == "Shape" else input_names))
            if name in summaries
        )
    }
    if names := [name for name in cpu_names if name not in shape_node_names]:
        message = f"{len(names):,} nodes run on the CPU: {format_names(names)}"
        measurements.check_results.append(CheckResult("worker", "fallback", message))


def _list_node_errors(sweep: SweepResult) -> list[tuple[str, float]]:
    """Return the relative error that each inexact node adds, in graph order."""
    return [
        entry for record in sweep.records if record.value_check for entry in record.value_check.layer_errors
    ]
