"""Runs a model on a backend in segments, and checks each node on the backend's own inputs."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ttsconform.fixtures.native.onnx.model import Feed, OnnxModel
from ttsconform.fixtures.native.onnx.nodes import OnnxCall
from ttsconform.fixtures.native.onnx.oracle.evaluation import evaluate_call
from ttsconform.fixtures.native.onnx.segments import MAX_SEGMENT_NODE_COUNT, Segment, SegmentCursor
from ttsconform.fixtures.native.onnx.work import compute_work
from ttsconform.fixtures.ops.graph import NativeCall, Node
from ttsconform.fixtures.ops.oracle.generic import is_float_tensor
from ttsconform.fixtures.ops.precision import Contract
from ttsconform.runners.isolation.process import FATAL_VERDICTS, WorkerFailure
from ttsconform.suites.cases.workload import Workload
from ttsconform.suites.checks.value_check import ValueCheckResult
from ttsconform.suites.checks.verdict import CheckResult
from ttsconform.suites.native.onnx.engine import UNMEASURED_CALL, UNOPTIMIZED, OnnxEngine, Outputs, RunResult
from ttsconform.suites.native.onnx.node_check import NoReferenceError, adapt_contract, check_node
from ttsconform.suites.native.onnx.tensor_trace import TensorTrace

MAX_FATAL_FAILURE_COUNT = 2  # of one op type; each costs a worker, and perhaps a GPU reset


@dataclass
class NodeRecord:
    """The outcome of one node."""

    name: str
    summary: Node
    result: CheckResult
    contract: Contract = field(default_factory=Contract)
    value_check: ValueCheckResult | None = None
    worker_failure: WorkerFailure | None = None

    def __str__(self) -> str:
        return f"{self.name} ({self.summary.op})"


@dataclass
class SweepResult:
    """The outcome of every node, for one set of inputs."""

    records: list[NodeRecord] = field(default_factory=list)
    trace: TensorTrace = field(default_factory=TensorTrace)
    outputs: Outputs = field(default_factory=dict)  # the model's; empty if the sweep could not finish
    seconds: float = 0.0  # the total run time of the segments
    heaviest_workloads: dict[str, tuple[str, Workload]] = field(default_factory=dict)  # by op: node, workload
    # Failures of several nodes together, which none of them shows alone.
    segment_failures: list[CheckResult] = field(default_factory=list)

    @property
    def nodes(self) -> list[Node]:
        """The summary of each node, with its work."""
        return [record.summary for record in self.records]


class NodeSweep:
    """One run of `model` on `feed`. Without `checks_values` it only traces the tensors."""

    def __init__(
        self, engine: OnnxEngine, model: OnnxModel, feed: Feed, *, checks_values: bool = True
    ) -> None:
        self._engine = engine
        self._model = model
        self._checks_values = checks_values
        self._cursor = SegmentCursor(model, feed, model.output_names)
        self._result = SweepResult()
        self._isolation_stop = 0  # the nodes before this index run alone
        self._fatal_failure_counts: Counter[str] = Counter()
        self._max_work: dict[str, int] = {}
        for name, value in feed.items():
            self._result.trace.add_tensor(name, value)

    def run_nodes(self) -> SweepResult:
        """Run and check every node."""
        cursor = self._cursor
        try:
            while not cursor.is_finished:
                self._run_next_segment()
            self._result.outputs = {name: cursor.get_value(name) for name in self._model.output_names}
        except NoReferenceError as error:
            result = CheckResult("worker", "not-run", f"its inputs are unavailable: {error}")
            for index, node in list(enumerate(self._model.nodes))[len(self._result.records) :]:
                summary = Node(node.op_type, (), f"{index}", native=UNMEASURED_CALL)
                self._result.records.append(NodeRecord(node.name, summary, result))
        return self._result

    def _run_next_segment(self) -> None:
        cursor = self._cursor
        is_isolated = cursor.index < self._isolation_stop
        segment = cursor.plan_segment(1 if is_isolated else MAX_SEGMENT_NODE_COUNT)
        try:
            run = self._run_segment(segment)
        except WorkerFailure as failure:
            if is_isolated or len(segment.nodes) == 1:
                self._skip_segment(segment, failure)
            else:
                self._isolate_segment(segment, failure)
            return
        self._result.seconds += run.seconds
        for contract in run.contracts:
            call = cursor.get_call()
            record = self._check_call(call, run.outputs, contract)
            can_run_alone = len(segment.nodes) > 1 and not cursor.involves_sequence
            if record.result.verdict == "wrong" and can_run_alone and self._pass_alone(call, segment, run):
                return  # the rest of the segment was computed from the discarded output
            self._add_record(record, call, run.outputs)

    def _run_segment(self, segment: Segment) -> RunResult:
        for node in segment.nodes:
            failure_count = self._fatal_failure_counts[node.op_type]
            if failure_count >= MAX_FATAL_FAILURE_COUNT:
                raise WorkerFailure("not-run", f"not run: {node.op_type} ended {failure_count} workers")
        if not segment.output_names:  # only sequences that nothing reads
            return RunResult({}, [Contract()] * len(segment.nodes), 0.0)
        return self._engine.run_segment(self._model, segment, segment.output_names)

    def _isolate_segment(self, segment: Segment, failure: WorkerFailure) -> None:
        """Run the nodes of a failed segment one at a time, and keep its failure if none of them fails."""
        start = self._cursor.index
        self._isolation_stop = start + len(segment.nodes)
        while self._cursor.index < self._isolation_stop:
            self._run_next_segment()
        if not any(record.worker_failure for record in self._result.records[start:]):
            location = f"the nodes from {segment.nodes[0].name} to {segment.nodes[-1].name}"
            message = f"{location} fail together, and not alone: {failure}"
            self._result.segment_failures.append(CheckResult("worker", failure.verdict, message))

    def _skip_segment(self, segment: Segment, failure: WorkerFailure) -> None:
        """Record `failure`, and continue on the reference's outputs."""
        for node in segment.nodes:
            if failure.verdict in FATAL_VERDICTS:
                self._fatal_failure_counts[node.op_type] += 1
            call = self._cursor.get_call()
            result = CheckResult("worker", failure.verdict, str(failure))
            record = NodeRecord(node.name, self._summarize_call(call, []), result)
            record.worker_failure = failure.with_traceback(None)
            try:
                outputs = _evaluate_in_own_type(call)
            except NoReferenceError:
                self._result.records.append(record)
                raise
            self._add_record(record, call, outputs)

    def _pass_alone(self, call: OnnxCall, segment: Segment, run: RunResult) -> bool:
        """If the node is right alone, and its other result in `segment` is repeatable, record a pass.

        An engine may fuse nodes whose outputs are read, or keep f32 between f16 nodes. The node then
        did not receive the inputs that were read. The check of the whole graph covers such fusion.
        """
        try:
            alone = self._run_segment(self._cursor.plan_segment(1))
            record = self._check_call(call, alone.outputs, alone.contracts[0])
            if record.result.verdict != "pass":
                return False
            names = list(alone.outputs)
            repeated = self._engine.run_segment(self._model, segment, names).outputs
        except WorkerFailure as failure:
            self._result.segment_failures.append(CheckResult("worker", failure.verdict, str(failure)))
            return False
        if any(repeated[name].tobytes() != run.outputs[name].tobytes() for name in names):
            return False
        self._add_record(record, call, alone.outputs)
        return True

    def _check_call(self, call: OnnxCall, outputs: Outputs, contract: Contract) -> NodeRecord:
        actual = [outputs.get(name) for name in call.node.output]
        summary = self._summarize_call(call, [value for value in actual if value is not None])
        contract = adapt_contract(contract, [*call.values.values(), *actual])
        record = NodeRecord(call.node.name, summary, CheckResult("worker", "pass"), contract)
        if self._checks_values:
            try:
                record.value_check = check_node(call, actual, contract)
                record.result = record.value_check.to_check_result()
            except NoReferenceError as error:
                record.result = CheckResult("worker", "not-run", f"no reference evaluates it: {error}")
        return record

    def _summarize_call(self, call: OnnxCall, outputs: list[Any]) -> Node:
        arguments = f"{_format_tensors(call.inputs)} -> {_format_tensors(outputs)}"
        native = NativeCall(arguments, ((),), *compute_work(call, outputs))
        return Node(call.op, (), f"{self._cursor.index}", native=native)

    def _add_record(self, record: NodeRecord, call: OnnxCall, outputs: Mapping[str, Any]) -> None:
        cursor = self._cursor
        self._result.records.append(record)
        tensors = {
            name: outputs[name] for name in call.node.output if isinstance(outputs.get(name), np.ndarray)
        }
        self._result.trace.add_call(call, tensors)
        if not cursor.sequence_names.isdisjoint(call.node.output):  # its consumers are checked against these
            outputs = _evaluate_in_own_type(call) | tensors
        elif record.result.verdict == "pass" and not cursor.involves_sequence:
            self._keep_if_heaviest(record)
        cursor.advance(outputs)

    def _keep_if_heaviest(self, record: NodeRecord) -> None:
        """Save the next node's inputs for timing, if it has the most work of its op type so far."""
        op = record.summary.op
        assert record.summary.native
        work = record.summary.native.flops + record.summary.native.nbytes
        if self._engine.context.skips_timing or not self._checks_values or work <= self._max_work.get(op, 0):
            return
        self._max_work[op] = work
        segment = self._cursor.plan_segment(1)
        workload = self._engine.build_workload(
            segment.proto,
            self._model.data_directory,
            [segment.feed],
            segment.output_names,
            [record.summary],
            UNOPTIMIZED,
            slot=f"heaviest-{id(self._result)}-{list(self._max_work).index(op)}",
        )
        self._result.heaviest_workloads[op] = (record.name, workload)


def _evaluate_in_own_type(call: OnnxCall) -> dict[str, Any]:
    """Return the reference's outputs by name. A float64 result takes the type of the first float input."""
    try:
        with np.errstate(all="ignore"):
            outputs = evaluate_call(call)
    except Exception as error:  # `onnx.reference` raises many types
        raise NoReferenceError(f"neither the engine nor a reference evaluates {call.node.name}") from error
    dtype = next((x.dtype for x in call.values.values() if is_float_tensor(x)), np.float32)
    is_widened = [call.op != "Cast" and getattr(value, "dtype", None) == np.float64 for value in outputs]
    outputs = [
        value.astype(dtype) if flag else value for value, flag in zip(outputs, is_widened, strict=True)
    ]
    return dict(zip(call.node.output, outputs, strict=False))


def _format_tensors(values: list[Any]) -> str:
    return ", ".join(
        f"{value.dtype.name}{list(value.shape)}" for value in values if isinstance(value, np.ndarray)
    )
