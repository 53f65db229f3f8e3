"""Checks each node of a reference graph on the engine's own inputs and weights, so no error propagates."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from ttsconform.fixtures.models.reference import StageRun
from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.graph import Node
from ttsconform.fixtures.ops.oracle import ExpectedValue, evaluate_node
from ttsconform.fixtures.ops.precision import FORMATS, Contract
from ttsconform.suites.checks.tolerance import compare_values
from ttsconform.suites.checks.traced.arithmetic import ATTENTION_OPS, infer_contract
from ttsconform.suites.checks.traced.mistakes import Mistakes, evaluate_mistakes
from ttsconform.suites.checks.traced.row_search import WINDOW_SIZE, Rows, RowSearch
from ttsconform.suites.checks.traced.tensors import TracedTensor
from ttsconform.suites.checks.traced.weights import EngineWeight, WeightSearch
from ttsconform.suites.results.schema import Accuracy

FIRST_PASS_SUFFIX = ".pass0"  # the graph of the code predictor's first pass stands for every pass


class Segment(NamedTuple):
    """The rows of a tensor that belong to one stage: from `start` to the next segment's."""

    stage: str
    describe_row: Callable[[int], str]  # takes an index relative to `start`
    start: int = 0


@dataclass(frozen=True, kw_only=True)
class NodeCheck:
    """The result of checking one tensor of the reference in one stage."""

    stage: str
    name: str
    op: str
    problem: str = ""  # empty if it passed
    diagnosis: str = ""
    contract: Contract | None = None
    accuracy: Accuracy | None = None
    weight_type: str = ""


class _Expectation(NamedTuple):
    """What is known of a tensor before it is sought. All arrays have one row for each position."""

    name: str
    op: str
    expected: ExpectedValue
    start_indices: Array
    weights: Mapping[str, EngineWeight]
    contract: Contract = Contract()
    evaluate_mistakes: Callable[[], Mistakes] = lambda: iter(())
    input_indices: Array | None = None  # of each row's last input; None if it has no traced input
    tensor: TracedTensor | None = None  # the traced tensor that must hold all rows in order, if it is known


class GraphChecker:
    """Finds the outputs of reference nodes in `trace`, and passes each result to `report`.

    A signal is handled as one row for each time step. After a failure, the rows of the failing segment and of
    later ones are dropped, so the rows that a method returns may be fewer than those that it was given.
    """

    def __init__(self, trace: Sequence[TracedTensor], report: Callable[[NodeCheck], None]) -> None:
        self.weight_search = WeightSearch(trace)
        self._row_search = RowSearch(trace)
        self._trace = trace
        self._attention_indices = [tensor.index for tensor in trace if tensor.op in ATTENTION_OPS]
        self._report = report

    def check_sum(
        self,
        name: str,
        terms: Sequence[Array],
        start_indices: Array,
        tables: Mapping[str, EngineWeight],
        segments: Sequence[Segment],
        tensor: TracedTensor | None = None,
    ) -> Rows:
        """Find the sum of `terms`, which are rows of `tables`: anywhere, or as the rows of `tensor`."""
        magnitude = np.abs(terms).sum(axis=0, dtype=np.float64)
        sigma = FORMATS["f32"].roundoff * (magnitude + magnitude.mean()) + FORMATS["f32"].smallest_normal
        expected = ExpectedValue(np.sum(terms, axis=0, dtype=np.float64), sigma)
        return self._check_rows(
            _Expectation(name, "embedding", expected, start_indices, tables, tensor=tensor), segments
        )

    def check_subgraph(
        self,
        run: StageRun,
        inputs: Mapping[str, Rows],
        output_name: str,
        segments: Sequence[Segment],
        sequence_length: int | None = None,
    ) -> Rows:
        """Check the nodes of `run` between `inputs` and `output_name`, and return that output.

        The rows are one causal sequence, or independent ones of `sequence_length` rows each.
        """
        tensors = dict(inputs)
        signal_names: set[str] = set()
        frame_count = min(len(rows.values) for rows in inputs.values())
        if not frame_count:
            return min(inputs.values(), key=lambda rows: len(rows.values))
        for node in _list_nodes_between(run, set(inputs), output_name):
            operands = {name: tensors[name] for name in node.inputs if name in tensors}
            first_operand = next(iter(operands.values()))
            is_signal = not signal_names.isdisjoint(operands)
            if is_signal != (node.op == "transpose"):
                signal_names.add(node.output)
            if node.op in ("transpose", "kv_write"):
                tensors[node.output] = first_operand
                continue
            row_count = len(first_operand.values)
            layout = _Layout(is_signal, sequence_length or row_count, frame_count)
            output = self._check_node(run, node, operands, layout, segments)
            if not len(output.values):
                return output
            tensors[node.output] = output
            if len(segments) > 1 and len(output.values) < row_count:
                tensors = {name: rows.select(slice(len(output.values))) for name, rows in tensors.items()}
        return tensors[output_name]

    def _check_node(
        self,
        run: StageRun,
        node: Node,
        operands: Mapping[str, Rows],
        layout: "_Layout",
        segments: Sequence[Segment],
    ) -> Rows:
        start_indices = np.max([rows.trace_indices for rows in operands.values()], axis=0)
        weights = {
            name: self.weight_search.load_weight(run.values[name])
            for name in node.inputs
            if name in run.graph.weights
        }
        values = {name: weight.values for name, weight in weights.items()}
        values |= {
            name: rows.values.T if layout.is_signal else rows.values for name, rows in operands.items()
        }
        positions = np.arange(len(start_indices)) % layout.sequence_length
        inputs = [values.get(name, positions) for name in node.inputs]

        consumers = [self.weight_search.list_consumers(weight) for weight in weights.values()]
        window = [
            tensor for start in start_indices[[0, -1]] for tensor in self._trace[start : start + WINDOW_SIZE]
        ]
        contract = infer_contract(node, consumers[0] if consumers else [], window)
        input_indices = start_indices
        # Under a wide bound, a tensor from before the node's last step could match too.
        if consumers:
            start_indices = _advance_to_next(start_indices, [consumer.index for consumer in consumers[-1]])
        elif node.op == "attention":
            start_indices = _advance_to_next(start_indices, self._attention_indices)
        evaluate = partial(layout.evaluate_rows, contract)
        expected = evaluate(node, inputs)
        input_rows = np.arange(len(expected.value)) * len(start_indices) // len(expected.value)
        expectation = _Expectation(
            name=node.output.removesuffix(FIRST_PASS_SUFFIX),
            op=node.op,
            expected=expected,
            start_indices=start_indices[input_rows],
            input_indices=input_indices[input_rows],
            weights=weights,
            contract=contract,
            evaluate_mistakes=partial(evaluate_mistakes, node, inputs, evaluate),
        )
        return self._check_rows(expectation, segments)

    def _check_rows(self, expectation: _Expectation, segments: Sequence[Segment]) -> Rows:
        """Report the result in each of `segments`, and return the rows before the first that fails."""
        expected = expectation.expected
        if expectation.tensor:
            found = self._row_search.match_tensor(expected, expectation.tensor)
        else:
            found = self._row_search.find_rows(expected, expectation.start_indices)
        leaves = [leaf for weight in expectation.weights.values() for leaf in weight.leaves]
        ends = [*(segment.start for segment in segments[1:]), len(expected.value)]
        for segment, end in zip(segments, ends, strict=True):
            rows = slice(segment.start, min(end, len(expected.value)))
            if rows.start >= rows.stop:
                break
            accuracy = None
            diagnosis = ""
            problem = _describe_conversion_problem(expectation.weights)
            if not problem and len(found.values) < rows.stop:
                diagnosis, closest_rows = self._diagnose_rows(
                    expectation, slice(len(found.values), rows.stop)
                )
                location = segment.describe_row(len(found.values) - rows.start)
                problem = f"no traced tensor has its values in {location}"
                problem += _describe_distance(closest_rows, expected.value[len(found.values) :])
            elif not problem:
                accuracy, problem, _ = compare_values(found.values[rows], _select_rows(expected, rows))
            check = NodeCheck(
                stage=segment.stage,
                name=expectation.name,
                op=expectation.op,
                problem=problem,
                diagnosis=diagnosis,
                contract=expectation.contract,
                accuracy=accuracy,
                weight_type=leaves[0].type_name if leaves else "",
            )
            self._report(check)
            if problem:
                return found.select(slice(segment.start))
        return found

    def _diagnose_rows(self, expectation: _Expectation, rows: slice) -> tuple[str, Array | None]:
        """Return the evidence on why `rows` have no match, and the engine's most likely values of them."""
        # The search starts after the inputs: that they are in the trace is no evidence.
        input_indices = expectation.input_indices
        start_indices = (expectation.start_indices if input_indices is None else input_indices + 1)[rows]
        for description, mistaken in expectation.evaluate_mistakes():
            # A mistake must reproduce every remaining row of the stage.
            found = self._row_search.find_rows(_select_rows(mistaken, rows), start_indices, is_local=True)
            if len(found.values) == len(start_indices):
                return f"the engine's tensor is reproduced by {description}", found.values
        missing_names = [name for name, weight in expectation.weights.items() if not weight.leaves]
        diagnosis = (
            f"no tensor that the engine read has the values of {missing_names[0]}" if missing_names else ""
        )
        return diagnosis, self._row_search.find_closest_rows(expectation.expected.value[rows], start_indices)


class _Layout(NamedTuple):
    """How the rows of a node's operands map to the tensors that the oracle takes."""

    is_signal: bool
    sequence_length: int
    frame_count: int

    def evaluate_rows(self, contract: Contract, node: Node, inputs: Sequence[Array]) -> ExpectedValue:
        """Return the output of `node` as rows. Audio has one row for each frame."""
        if node.op == "attention":
            sequences = [
                evaluate_node(node, [x[start : start + self.sequence_length] for x in inputs], contract)
                for start in range(0, len(inputs[0]), self.sequence_length)
            ]
            return ExpectedValue(*map(np.concatenate, zip(*sequences, strict=True)))
        expected = evaluate_node(node, inputs, contract)
        if not self.is_signal:
            return expected
        if len(expected.value) == 1:
            return ExpectedValue(*(part.T.reshape(self.frame_count, -1) for part in expected))
        return ExpectedValue(expected.value.T, expected.sigma.T)


def _list_nodes_between(run: StageRun, input_names: set[str], output_name: str) -> list[Node]:
    needed_names = {output_name}
    nodes = []
    for node in reversed(run.graph.nodes):
        if node.output in needed_names - input_names:
            needed_names.update(node.inputs)
            nodes.append(node)
    return nodes[::-1]


def _advance_to_next(start_indices: Array, trace_indices: Sequence[int]) -> Array:
    """Move each of `start_indices` to the next of the sorted `trace_indices`, if one is near."""
    next_indices = np.append(trace_indices, np.inf)[np.searchsorted(trace_indices, start_indices, "right")]
    is_near = next_indices <= start_indices + WINDOW_SIZE
    return np.where(is_near, next_indices, start_indices).astype(np.int64)


def _select_rows(expected: ExpectedValue, rows: slice) -> ExpectedValue:
    return ExpectedValue(expected.value[rows], expected.sigma[rows])


def _describe_conversion_problem(weights: Mapping[str, EngineWeight]) -> str:
    problems = (
        f"the weight {name} was converted wrongly: {weight.problem}"
        for name, weight in weights.items()
        if weight.problem
    )
    return next(problems, "")


def _describe_distance(closest_rows: Array | None, expected_values: Array) -> str:
    if closest_rows is None:
        return ""
    actual = closest_rows.astype(np.float64).ravel()
    expected = expected_values[: len(closest_rows)].ravel()
    relative_error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    cosine = actual @ expected / (np.linalg.norm(actual) * np.linalg.norm(expected))
    return f"; the closest has a relative error of {relative_error:.2g} (cosine {cosine:.6f})"
