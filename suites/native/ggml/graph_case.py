"""A whole recorded ggml graph with fusion and memory reuse, checked against a run without either."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import override

import msgspec
import numpy as np
from msgspec.structs import replace

from ttsconform.fixtures.native.ggml.graph import GgmlGraph, decode_payload, format_node_name, parse_node_name
from ttsconform.fixtures.native.ggml.movement import STEP_FUNCTIONS
from ttsconform.fixtures.native.ggml.oracle import allow_output_rounding
from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.graph import Graph
from ttsconform.fixtures.ops.oracle import ExpectedValue
from ttsconform.fixtures.ops.precision import Contract
from ttsconform.suites.cases.workload import Workload
from ttsconform.suites.checks.tolerance import derive_stage_bound
from ttsconform.suites.checks.value_check import ValueCheckResult
from ttsconform.suites.execution.backend_context import BackendContext
from ttsconform.suites.execution.native_case import NativeCase
from ttsconform.suites.native.ggml.comparison import check_tensor
from ttsconform.suites.native.ggml.ramp_steps import list_size_ramps

STEP_TIMEOUT_SECONDS_PER_NODE = 0.2
DIAGNOSIS = "the same nodes give another result one at a time, without fusion and memory reuse"


@dataclass(eq=False, kw_only=True)
class GraphCase(NativeCase):
    """The node cases check each kernel. This checks that they give the same result together."""

    _expected_outputs: dict[str, ExpectedValue] = field(default_factory=dict)  # of the last failed check

    @override
    def compute_expected_outputs(
        self, workload: Workload, contracts: Sequence[Contract]
    ) -> dict[str, ExpectedValue]:
        return self._expected_outputs

    @override
    def check_outputs(
        self,
        context: BackendContext,
        workload: Workload,
        contracts: Sequence[Contract],
        outputs: Mapping[str, Array],
    ) -> ValueCheckResult:
        graph = decode_payload(workload.graph)
        expected_outputs = _compute_references(context, workload.graph, graph, contracts, outputs)
        checks = {name: check_tensor(outputs[name], expected) for name, expected in expected_outputs.items()}
        for name, check in checks.items():
            if check.problem:
                tensor = graph.tensors[parse_node_name(name)]
                check.problem = f"{name} ({tensor.op} {tensor.name!r}): {check.problem}"
                check.diagnosis = DIAGNOSIS
                self._expected_outputs = expected_outputs
                return check
        return max(checks.values(), key=lambda check: check.accuracy.worst)

    @override
    def list_size_ramps(self, workload: Workload) -> list[list[Graph]]:
        return list_size_ramps(decode_payload(workload.graph))


def add_discontinuous_outputs(graph: GgmlGraph) -> GgmlGraph:
    """Return `graph` with each discontinuous node, and its inputs, among the outputs."""
    nodes = _list_discontinuous_nodes(graph)
    inputs = graph.list_producers(source for index in nodes for source in graph.list_inputs(index))
    return replace(graph, outputs=tuple(sorted({*graph.outputs, *nodes, *inputs})))


def _list_discontinuous_nodes(graph: GgmlGraph) -> list[int]:
    """Return the nodes, such as a sampler's, at which one rounding of a computed input changes the result."""
    nodes = []
    for index in graph.computing_indices:
        node = graph.tensors[index]
        if node.op in STEP_FUNCTIONS or node.is_integer:
            producers = graph.list_producers(graph.list_inputs(index))
            if not all(graph.tensors[producer].is_integer for producer in producers):
                nodes.append(index)
    return nodes


def _compute_references(
    context: BackendContext,
    summary: Graph,
    graph: GgmlGraph,
    contracts: Sequence[Contract],
    outputs: Mapping[str, Array],
) -> dict[str, ExpectedValue]:
    """Return the expected value of each output that is not forced to the engine's own value."""
    forced_values = {
        index: outputs[format_node_name(index)].astype(np.float64).tobytes()
        for index in _list_discontinuous_nodes(graph)
    }
    stepped_graph = replace(graph, is_stepped=True, forced_values=forced_values)
    stepped = _run_reference(context, summary, stepped_graph)
    perturbed = None
    if not all(np.array_equal(outputs[name], stepped[name], equal_nan=True) for name in outputs):
        perturbed = _run_reference(context, summary, replace(stepped_graph, is_perturbed=True))
    node_contracts = dict(zip(graph.computing_indices, contracts, strict=True))
    references = {}
    for index in graph.outputs:
        if index in forced_values:
            continue
        name = format_node_name(index)
        expected = allow_output_rounding(graph.tensors[index], stepped[name], node_contracts[index])
        if perturbed and not graph.tensors[index].is_integer:
            expected = _widen_bound(expected, perturbed[name])
        references[name] = expected
    return references


def _widen_bound(expected: ExpectedValue, perturbed: Array) -> ExpectedValue:
    is_finite = np.isfinite(expected.value) & np.isfinite(perturbed)
    value, perturbed_value, sigma = (
        np.where(is_finite, array, 0) for array in (expected.value, perturbed, expected.sigma)
    )
    bound = derive_stage_bound(value, ExpectedValue(perturbed_value, sigma), None)
    return ExpectedValue(expected.value, np.maximum(bound.sigma, expected.sigma))


def _run_reference(context: BackendContext, summary: Graph, graph: GgmlGraph) -> dict[str, Array]:
    """Run `graph` in place of the case's own graph: a device may not have room for both."""
    supervisor = context.supervisor
    supervisor.load(replace(summary, native_payload=msgspec.msgpack.encode(graph)), {})
    supervisor.run(extra_timeout_seconds=STEP_TIMEOUT_SECONDS_PER_NODE * len(summary.nodes))
    return supervisor.read()
