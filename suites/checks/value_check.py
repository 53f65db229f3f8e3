"""Checks the outputs that a backend computed, for an op or a whole stage."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.graph import Graph, Node
from ttsconform.fixtures.ops.oracle import ExpectedValue
from ttsconform.fixtures.ops.oracle.propagation import compute_exact_outputs, walk_graph
from ttsconform.fixtures.ops.precision import Contract
from ttsconform.golden.format import OutputKind
from ttsconform.suites.cases.case_types import Case
from ttsconform.suites.cases.output_sampling import OutputSample
from ttsconform.suites.cases.workload import Workload
from ttsconform.suites.checks.diagnosis import diagnose_error
from ttsconform.suites.checks.expected_values import (
    compute_expected_extra_outputs,
    compute_expected_node_output,
    compute_expected_op_output,
    compute_expected_stage_outputs,
    load_op_inputs,
)
from ttsconform.suites.checks.tolerance import (
    compare_values,
    compute_relative_error,
    describe_range_overflow,
    report_wrong_shape,
)
from ttsconform.suites.checks.unsampled_positions import find_wrong_positions
from ttsconform.suites.checks.verdict import CheckResult
from ttsconform.suites.results.schema import Accuracy

MAX_UNSAMPLED_FLOPS = 1e10
MIN_SIGNAL_LENGTH = 8193  # a last axis this long is described in samples, whatever the op

# Each observer is called for every comparison with (actual, oracle values, op or None, contract).
comparison_observers: list[Callable[[Array, Array, str | None, Contract], None]] = []


@dataclass
class ValueCheckResult:
    """The accuracy of a workload's outputs, and the evidence if they are wrong."""

    accuracy: Accuracy
    problem: str = ""  # empty when the values are within tolerance
    diagnosis: str = ""
    range_overflow: str = ""  # set if the engine's tensor type cannot hold the values
    failing_op: str | None = None
    layer_errors: list[tuple[str, float]] = field(default_factory=list)

    def is_worse_than(self, other: "ValueCheckResult | None") -> bool:
        """Whether this result replaces `other` in the report: it failed, or came closer to its bound."""
        return other is None or bool(self.problem) or self.accuracy.worst > other.accuracy.worst

    def to_check_result(self, message_prefix: str = "") -> CheckResult:
        """Convert to the input of `determine_verdict`."""
        if not self.problem:
            return CheckResult("values", "pass")
        if self.range_overflow:
            return CheckResult("values", "too-large", self.range_overflow)
        return CheckResult("values", "wrong", message_prefix + self.problem)


def check_case_outputs(
    case: Case, workload: Workload, contracts: Sequence[Contract], outputs: Mapping[str, Array]
) -> ValueCheckResult:
    """Check `outputs` with the tolerance that `case` declares."""
    if not case.op:
        return check_stage_outputs(workload, contracts, outputs, case.output_kinds)
    graph = workload.graph
    (node,) = graph.nodes
    value_check = check_op_output(
        workload, contracts[0], outputs[node.output], sampled=case.samples_output, is_exact=case.is_exact
    )
    if value_check.problem or not node.extra_outputs:
        return value_check
    return (
        _find_wrong_extra_output(graph, node, load_op_inputs(workload), contracts[0], outputs) or value_check
    )


def check_output_shape(actual: Array, expected_shape: Sequence[int]) -> ValueCheckResult | None:
    """Return a failure if `actual` has another shape than `expected_shape`."""
    if actual.shape == tuple(expected_shape):
        return None
    comparison = report_wrong_shape(actual.shape, expected_shape)
    return ValueCheckResult(comparison.accuracy, comparison.problem)


def check_op_output(
    workload: Workload, contract: Contract, actual: Array, *, sampled: bool = False, is_exact: bool = False
) -> ValueCheckResult:
    """Check the output of a one-node workload. `sampled` allows the oracle to compute a subset of it."""
    graph = workload.graph
    (node,) = graph.nodes
    shape = graph.specs[node.output].shape
    if shape_failure := check_output_shape(actual, shape):
        _notify_observers(actual, np.empty(shape), node.op, contract)
        return shape_failure
    is_affordable = graph.compute_work(node).flops <= MAX_UNSAMPLED_FLOPS
    # A NaN or infinity outside the sample must be reported, so it disables sampling.
    sampled = (sampled or not is_affordable) and bool(np.isfinite(actual).all())
    sample, expected = compute_expected_op_output(workload, contract, sampled=sampled, is_exact=is_exact)
    sampled_actual = sample.select_elements(node, actual)
    _notify_observers(sampled_actual, expected.value, node.op, contract)
    comparison = compare_values(sampled_actual, expected)
    if not comparison.problem:
        if sampled_actual.size == actual.size:
            return ValueCheckResult(comparison.accuracy)
        inputs = load_op_inputs(workload)
        wrong_positions = find_wrong_positions(graph, node, inputs, contract, actual)
        if not wrong_positions:
            return ValueCheckResult(comparison.accuracy)
        sample = wrong_positions
        expected = compute_expected_node_output(graph, node, inputs, contract, sample)
    if sampled and is_affordable:  # the diagnosis needs the whole error pattern
        sample, expected = compute_expected_op_output(workload, contract, is_exact=is_exact)
    return _check_node_output(node, load_op_inputs(workload), contract, actual, expected, sample, is_exact)


def measure_sample_error(workload: Workload, contract: Contract, actual: Array) -> float:
    """Return the error of a one-node workload's sampled output, as a ratio to the nearest limit."""
    (node,) = workload.graph.nodes
    if shape_failure := check_output_shape(actual, workload.graph.specs[node.output].shape):
        return shape_failure.accuracy.worst
    sample, expected = compute_expected_op_output(workload, contract, sampled=True)
    accuracy = compare_values(sample.select_elements(node, actual), expected).accuracy
    return max(accuracy.worst, accuracy.rms)


def check_stage_outputs(
    workload: Workload,
    contracts: Sequence[Contract],
    outputs: Mapping[str, Array],
    output_kinds: Mapping[str, OutputKind],
) -> ValueCheckResult:
    """Check each output of a whole stage, and report the worst."""
    expected_outputs = compute_expected_stage_outputs(workload, contracts, output_kinds)
    comparisons = {}
    for name, expected in expected_outputs.items():
        _notify_observers(outputs[name], expected.value, None, contracts[-1])
        comparisons[name] = compare_values(outputs[name], expected, output_kinds.get(name))
    worst_name, worst = max(
        comparisons.items(),
        key=lambda item: (bool(item[1].problem), max(item[1].accuracy.worst, item[1].accuracy.rms)),
    )
    layer_errors = [
        (name, compute_relative_error(outputs[name], expected_outputs[name].value))
        for node in workload.graph.nodes
        for name in node.outputs
        if name in expected_outputs
    ]
    problem = f"{worst_name}: {worst.problem}" if worst.problem else ""
    return ValueCheckResult(worst.accuracy, problem, layer_errors=layer_errors)


def find_first_wrong_node(
    workload: Workload, contracts: Sequence[Contract], tensors: Mapping[str, Array]
) -> tuple[Node, ValueCheckResult] | None:
    """Check each node of a stage on the backend's own inputs. `tensors` holds every node's output."""
    graph = workload.graph
    overwritten_caches = _find_overwritten_caches(graph)
    node_checks = []

    def check_node(index: int, inputs: list[Array]) -> tuple[Array, ...]:
        node = graph.nodes[index]
        actual = tensors[node.output]
        # Of a cache that a later node overwrites, only the rows written here can be checked.
        sample = OutputSample(inputs[2]) if node.output in overwritten_caches else OutputSample()
        expected = compute_expected_node_output(graph, node, inputs, contracts[index], sample)
        node_check = _check_node_output(node, inputs, contracts[index], actual, expected, sample)
        if node.extra_outputs and not node_check.problem:
            node_check = (
                _find_wrong_extra_output(graph, node, inputs, contracts[index], tensors) or node_check
            )
        node_checks.append(node_check)
        return tuple(tensors[name] for name in node.outputs)

    for node, _ in walk_graph(graph, workload.sources, check_node):
        if node_checks[-1].problem:
            return node, node_checks[-1]
    return None


def compute_layer_errors(workload: Workload, tensors: Mapping[str, Array]) -> list[tuple[str, float]]:
    """Return the relative error of each of a stage's intermediate `tensors`, in graph order."""
    graph = workload.graph
    names = tuple(tensors.keys() - _find_overwritten_caches(graph))
    exact_tensors = compute_exact_outputs(
        Graph(graph.inputs, graph.weights, graph.nodes, names), workload.sources
    )
    return [(name, compute_relative_error(tensors[name], exact)) for name, exact in exact_tensors.items()]


def _find_wrong_extra_output(
    graph: Graph, node: Node, inputs: Sequence[Array], contract: Contract, tensors: Mapping[str, Array]
) -> ValueCheckResult | None:
    for name, expected in compute_expected_extra_outputs(graph, node, inputs, contract).items():
        accuracy, problem, _ = compare_values(tensors[name], expected)
        if problem:
            return ValueCheckResult(accuracy, f"{name}: {problem}", f"its output {name} is wrong")
    return None


def _notify_observers(actual: Array, exact: Array, op: str | None, contract: Contract) -> None:
    for observer in comparison_observers:
        observer(actual, exact, op, contract)


def _find_overwritten_caches(graph: Graph) -> set[str]:
    writers = [node for node in graph.nodes if node.schema.overwrites_cache]
    return {node.output for node in writers} & {node.inputs[0] for node in writers}


def _check_node_output(
    node: Node,
    inputs: Sequence[Array],
    contract: Contract,
    actual: Array,
    expected: ExpectedValue,
    sample: OutputSample,
    is_exact: bool = False,
) -> ValueCheckResult:
    sampled_actual = sample.select_elements(node, actual)
    accuracy, problem, error_ratios = compare_values(sampled_actual, expected)
    if not (problem and error_ratios.size):
        return ValueCheckResult(accuracy, problem)
    diagnosis = diagnose_error(
        sampled_actual,
        expected,
        error_ratios,
        inputs=inputs,
        evaluate_under=None if is_exact else partial(sample.evaluate_node, node, inputs),
        is_signal=node.schema.has_signal_layout or actual.shape[-1] >= MIN_SIGNAL_LENGTH,
        indices=sample.get_indices(node, actual.shape),
        shape=actual.shape,
    )
    range_overflow = describe_range_overflow(contract, [*inputs, expected.value])
    return ValueCheckResult(accuracy, problem, diagnosis, range_overflow)
