"""Check the tensors that an engine dumped from one stage.

Each tensor's expected value is computed from the dumped tensors before it, so an error does not propagate.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
from msgspec.structs import replace

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.graph import Graph, Node, WeightType
from ttsconform.fixtures.ops.oracle import ExpectedValue, compute_exact_value
from ttsconform.fixtures.ops.oracle.propagation import walk_graph
from ttsconform.fixtures.ops.precision import FORMATS, Contract, Format
from ttsconform.fixtures.ops.sources import load_values
from ttsconform.golden.format import OutputKind
from ttsconform.suites.cases.workload import Workload
from ttsconform.suites.checks.diagnosis import diagnose_error
from ttsconform.suites.checks.dump_layouts import LayoutCandidate, list_layout_candidates
from ttsconform.suites.checks.expected_values import compute_expected_node_output
from ttsconform.suites.checks.tolerance import (
    NON_FINITE_ERROR,
    Comparison,
    compare_values,
    compute_relative_error,
    derive_stage_bound,
    report_wrong_shape,
)
from ttsconform.suites.results.schema import Verdict

# The NumPy types that hold fewer digits than f32.
STORAGE_FORMATS: dict[str, Format] = {"float16": "f16", "bfloat16": "bf16"}
# From this relative error up, a tensor is considered unrelated to its expected value.
UNRELATED_ERROR = 0.5


@dataclass(kw_only=True)
class TensorCheck:
    """The result of checking one dumped tensor."""

    node: Node
    contract: Contract
    comparison: Comparison
    relative_error: float = NON_FINITE_ERROR
    layout: LayoutCandidate | None = None  # None if the shape is wrong
    expected: ExpectedValue | None = None  # None if the shape is wrong
    upstream_names: tuple[str, ...] = ()  # the dumped tensors from which `expected` was computed
    has_known_inputs: bool = False  # only this node lies between known values and the tensor

    @property
    def verdict(self) -> Verdict:
        """The verdict: `not-run` if the values are correct only in an ambiguous layout."""
        if self.comparison.problem:
            return "wrong"
        if self.layout and self.layout.is_ambiguous:
            return "not-run"
        return "pass"

    @property
    def is_unrelated(self) -> bool:
        """Whether the tensor is too far from its expected value to be an approximation of it."""
        return self.relative_error >= UNRELATED_ERROR


@dataclass(frozen=True, kw_only=True)
class DumpChecker:
    """Checks `dumped_tensors`, keyed by node output name, against the graph of `workload`."""

    workload: Workload
    dumped_tensors: Mapping[str, Array]
    output_kinds: Mapping[str, OutputKind]
    get_contract: Callable[[Graph, Node], Contract]
    weight_type: WeightType

    def check_tensors(self) -> Iterator[TensorCheck]:
        """Yield a check for each dumped tensor, in graph order. No node after the last one is evaluated."""
        remaining_count = len(self.dumped_tensors)
        if not remaining_count:
            return
        evaluator = _PairedEvaluator(self)
        for node, _ in walk_graph(self.workload.graph, self.workload.explicit_sources, evaluator.evaluate):
            if node.output not in self.dumped_tensors:
                continue
            yield evaluator.checks.pop(node.output)
            remaining_count -= 1
            if not remaining_count:
                return

    def diagnose_tensor(self, check: TensorCheck, *, tries_other_contracts: bool) -> str:
        """Describe the error pattern of a failed `check`.

        `tries_other_contracts` also tests whether a lower precision explains the error.
        Each such contract costs another evaluation of the graph.
        """
        if not check.layout or not check.expected:
            return ""
        shape = check.expected.value.shape
        return diagnose_error(
            check.layout.values,
            check.expected,
            check.comparison.error_ratios,
            inputs=[self.dumped_tensors[name].astype(np.float64) for name in check.upstream_names],
            evaluate_under=partial(self._evaluate_under, check.node) if tries_other_contracts else None,
            is_signal=_is_signal(self.workload.graph, check.node),
            indices=[np.arange(size) for size in shape],
            shape=shape,
        )

    def _evaluate_under(self, node: Node, contract: Contract) -> ExpectedValue:
        """Return the expected output of `node` if every node has `contract`."""
        checker = dataclasses.replace(self, get_contract=lambda _graph, _node: contract)
        checks = checker.check_tensors()
        return next(check.expected for check in checks if check.node is node and check.expected)


class _PairedEvaluator:
    """Evaluates each node twice: exactly, and perturbed by the error that its contract allows.

    A node's value is the two results, stacked. The perturbed one uses weights of the declared type,
    so the bound allows for any quantizer of that type.
    """

    def __init__(self, checker: DumpChecker) -> None:
        self.checks: dict[str, TensorCheck] = {}
        self._checker = checker
        self._graph = checker.workload.graph
        self._typed_graph = self._graph.with_weight_type(checker.weight_type)
        self._random = np.random.default_rng(0)
        self._upstream_names: dict[str, tuple[str, ...]] = {}
        # The tensors of which the engine's own value is known exactly.
        self._known_names = {
            name for name, spec in self._graph.leaves.items() if spec == self._typed_graph.specs[name]
        }

    def evaluate(self, index: int, inputs: list[Array]) -> Array:
        """Return the stacked pair for node `index`, and record its check if its output was dumped."""
        node = self._graph.nodes[index]
        dumped = self._checker.dumped_tensors.get(node.output)
        storage_format = None if dumped is None else STORAGE_FORMATS.get(dumped.dtype.name)
        contract = self._get_contract(node, storage_format)
        exact_inputs, perturbed_inputs = self._split_inputs(node, inputs)
        has_known_inputs = self._known_names.issuperset(node.inputs)

        expected = compute_expected_node_output(self._typed_graph, node, perturbed_inputs, contract)
        exact = expected.value if has_known_inputs else compute_exact_value(node, exact_inputs)
        perturbed = self._perturb_values(expected.value, expected.sigma)
        upstream_names = [name for source in node.inputs for name in self._upstream_names.get(source, ())]
        self._upstream_names[node.output] = tuple(dict.fromkeys(upstream_names))
        if dumped is None:
            return np.stack([exact, perturbed])

        output_kind = self._checker.output_kinds.get(node.output)
        if not has_known_inputs:
            expected = derive_stage_bound(exact, ExpectedValue(perturbed, expected.sigma), output_kind)
        check = _check_best_layout(node, contract, dumped, expected, output_kind)
        check.upstream_names = self._upstream_names[node.output]
        check.has_known_inputs = has_known_inputs
        self.checks[node.output] = check
        if not check.layout or not np.isfinite(check.layout.values).all():
            return np.stack([expected.value, perturbed])
        return self._continue_from_dump(node.output, check.layout.values, storage_format)

    def _get_contract(self, node: Node, storage_format: Format | None) -> Contract:
        """Return the contract of `node`, with the output rounded to `storage_format` if that is coarser."""
        contract = self._checker.get_contract(self._typed_graph, node)
        if storage_format and FORMATS[storage_format].roundoff > FORMATS[contract.output].roundoff:
            return replace(contract, output=storage_format)
        return contract

    def _split_inputs(self, node: Node, inputs: list[Array]) -> tuple[list[Array], list[Array]]:
        """Return the exact and the perturbed inputs of `node`."""
        exact_inputs = []
        perturbed_inputs = []
        for name, value in zip(node.inputs, inputs, strict=True):
            if name not in self._graph.leaves:
                exact, perturbed = value
            elif name in self._known_names:
                exact = perturbed = value
            else:
                exact = value
                source = self._checker.workload.explicit_sources[name]
                perturbed = load_values(source, self._typed_graph.specs[name])
            exact_inputs.append(exact)
            perturbed_inputs.append(perturbed)
        return exact_inputs, perturbed_inputs

    def _continue_from_dump(self, name: str, values: Array, storage_format: Format | None) -> Array:
        """Return the pair with which later nodes read the dumped `values` of the tensor `name`."""
        self._upstream_names[name] = (name,)
        if storage_format:
            # The engine may have continued with more digits than it wrote.
            sigma = FORMATS[storage_format].roundoff * np.abs(values)
            return np.stack([values, self._perturb_values(values, sigma)])
        self._known_names.add(name)
        return np.stack([values, values])

    def _perturb_values(self, values: Array, sigma: Array) -> Array:
        return np.asarray(values + sigma * self._random.choice((-1, 1), values.shape))


def _check_best_layout(
    node: Node, contract: Contract, dumped: Array, expected: ExpectedValue, output_kind: OutputKind | None
) -> TensorCheck:
    """Check `dumped` in each candidate layout, and return the check that is closest to `expected`."""
    checks = [
        TensorCheck(
            node=node,
            contract=contract,
            comparison=compare_values(layout.values, expected, output_kind),
            relative_error=compute_relative_error(layout.values, expected.value),
            layout=layout,
            expected=expected,
        )
        for layout in list_layout_candidates(dumped.astype(np.float64), expected.value.shape)
    ]
    if not checks:
        comparison = report_wrong_shape(dumped.shape, expected.value.shape)
        return TensorCheck(node=node, contract=contract, comparison=comparison)

    def rank_check(check: TensorCheck) -> tuple[bool, float]:
        # Unrelated layouts rank equally, so the simplest is reported unless another one is close.
        return bool(check.comparison.problem), min(check.relative_error, UNRELATED_ERROR)

    return min(checks, key=rank_check)


def _is_signal(graph: Graph, node: Node) -> bool:
    """Return whether the output of `node` is [channels, samples], and not [rows, columns]."""
    producers = {producer.output: producer for producer in graph.nodes}
    is_transposed = False
    while not node.schema.is_matrix_product and node.inputs[0] in producers:
        if node.op == "transpose":
            is_transposed = not is_transposed
        node = producers[node.inputs[0]]
    return node.schema.is_convolution != is_transposed
