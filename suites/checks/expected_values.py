"""Computes the expected value and error bound of an op or a stage, for the suite and for every command."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from threading import Thread
from typing import Any

import numpy as np
from cachetools import LRUCache, cached
from msgspec.structs import replace

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.graph import Graph, Node
from ttsconform.fixtures.ops.oracle import ExpectedValue, evaluate_node_outputs
from ttsconform.fixtures.ops.oracle.propagation import compute_exact_outputs, compute_perturbed_outputs
from ttsconform.fixtures.ops.precision import Contract
from ttsconform.fixtures.ops.sources import load_values
from ttsconform.golden.format import OutputKind
from ttsconform.suites.cases.case_types import Case
from ttsconform.suites.cases.output_sampling import OutputSample, choose_output_sample
from ttsconform.suites.cases.workload import Workload, estimate_work
from ttsconform.suites.checks.tolerance import EXACT_SIGMA, derive_stage_bound

MIN_PARALLEL_ORACLE_FLOPS = 5e8
MAX_CACHED_ELEMENT_COUNT = 2**16
MAX_CACHE_BYTES = 2**27
Q4_K_GROUP_SIZE = 32
WHOLE_OUTPUT = OutputSample()

_load_cached_values = lru_cache(maxsize=6)(load_values)  # the points of a sweep share their weights


def _count_bytes(value: Any) -> int:
    if isinstance(value, dict):
        return sum(map(_count_bytes, value.values()))
    if isinstance(value, tuple):
        return sum(map(_count_bytes, value))
    return int(getattr(value, "nbytes", 0))


def _cache_results[T](function: Callable[..., T]) -> Callable[..., T]:
    """Share the oracle's results between backends with equal contracts, within `MAX_CACHE_BYTES`."""
    return cached(LRUCache(MAX_CACHE_BYTES, _count_bytes))(function)


def compute_expected_outputs(
    case: Case, workload: Workload, contracts: Sequence[Contract]
) -> dict[str, ExpectedValue]:
    """Return every element of each output of `workload`. `contracts` has one entry for each node."""
    if not case.op:
        return compute_expected_stage_outputs(workload, contracts, case.output_kinds)
    _, expected = compute_expected_op_output(workload, contracts[0], is_exact=case.is_exact)
    (node,) = workload.graph.nodes
    extra_outputs = {}
    if node.extra_outputs:
        extra_outputs = compute_expected_extra_outputs(
            workload.graph, node, load_op_inputs(workload), contracts[0]
        )
    return {node.output: expected, **extra_outputs}


def apply_weight_type(contract: Contract, graph: Graph, node: Node) -> Contract:
    """Add to `contract` the error that follows from the node's weight type."""
    if graph.get_weight_type(node) == "q4_k":
        return replace(contract, offset_block=Q4_K_GROUP_SIZE)
    return contract


def load_op_inputs(workload: Workload) -> list[Array]:
    """Return the decoded inputs of a one-node workload, in the node's order."""
    (node,) = workload.graph.nodes
    return [_load_cached_values(workload.sources[name], workload.graph.specs[name]) for name in node.inputs]


def compute_expected_node_output(
    graph: Graph, node: Node, inputs: Sequence[Array], contract: Contract, sample: OutputSample = WHOLE_OUTPUT
) -> ExpectedValue:
    """Return the elements in `sample` of the node's output on `inputs`."""
    return sample.evaluate_node(node, inputs, apply_weight_type(contract, graph, node))


def compute_expected_extra_outputs(
    graph: Graph, node: Node, inputs: Sequence[Array], contract: Contract
) -> dict[str, ExpectedValue]:
    """Return every element of each of the node's outputs after the first."""
    _, *expected = evaluate_node_outputs(node, inputs, apply_weight_type(contract, graph, node))
    return dict(zip(node.extra_outputs, expected, strict=True))


def compute_expected_op_output(
    workload: Workload, contract: Contract, *, sampled: bool = False, is_exact: bool = False
) -> tuple[OutputSample, ExpectedValue]:
    """Return the elements to check in a one-node workload's output, and their expected values.

    `sampled` allows a subset of a large output. `is_exact` caps sigma, for inputs with integer sums.
    """
    graph = workload.graph
    is_small = sampled or np.prod(graph.specs[graph.outputs[0]].shape) <= MAX_CACHED_ELEMENT_COUNT
    evaluate = _evaluate_small_op if is_small else _evaluate_large_op
    sample, expected = evaluate(workload, contract, sampled)
    if is_exact:
        expected = expected._replace(sigma=np.minimum(expected.sigma, EXACT_SIGMA))
    return sample, expected


def _evaluate_op(workload: Workload, contract: Contract, sampled: bool) -> tuple[OutputSample, ExpectedValue]:
    (node,) = workload.graph.nodes
    sample = choose_output_sample(workload.graph, node) if sampled else WHOLE_OUTPUT
    inputs = load_op_inputs(workload)
    return sample, compute_expected_node_output(workload.graph, node, inputs, contract, sample)


_evaluate_small_op = _cache_results(_evaluate_op)
_evaluate_large_op = lru_cache(maxsize=4)(_evaluate_op)


@_cache_results
def get_exact_outputs(workload: Workload) -> dict[str, Array]:
    """Return the float64 outputs: from the golden if it stores them, else from the oracle."""
    if workload.load_exact_outputs:
        return workload.load_exact_outputs()
    return compute_exact_outputs(workload.graph, workload.sources)


@_cache_results
def _get_perturbed_outputs(workload: Workload, contracts: tuple[Contract, ...]) -> dict[str, ExpectedValue]:
    graph = workload.graph
    node_contracts = [
        apply_weight_type(contract, graph, node)
        for contract, node in zip(contracts, graph.nodes, strict=True)
    ]
    return compute_perturbed_outputs(graph, workload.sources, node_contracts)


def compute_expected_stage_outputs(
    workload: Workload, contracts: Sequence[Contract], output_kinds: Mapping[str, OutputKind]
) -> dict[str, ExpectedValue]:
    """Return a stage's exact outputs, bounded by a run in which each node errs by its sigma."""
    exact_outputs: dict[str, Array] = {}
    # A large stage's two oracle runs take a core each. A daemon thread lets Ctrl-C exit at once.
    thread = Thread(target=lambda: exact_outputs.update(get_exact_outputs(workload)), daemon=True)
    is_parallel = estimate_work(workload.graph) > MIN_PARALLEL_ORACLE_FLOPS
    if is_parallel:
        thread.start()
    perturbed_outputs = _get_perturbed_outputs(workload, tuple(contracts))
    if is_parallel:
        thread.join()
    return {
        name: derive_stage_bound(exact, perturbed_outputs[name], output_kinds.get(name))
        for name, exact in (exact_outputs or get_exact_outputs(workload)).items()
    }
