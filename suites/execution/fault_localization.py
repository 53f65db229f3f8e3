"""Reruns a stage with its intermediate tensors as outputs, to locate a fault or measure the error."""

from collections.abc import Sequence

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.graph import Graph, Node
from ttsconform.fixtures.ops.precision import Contract
from ttsconform.suites.cases.workload import Workload
from ttsconform.suites.checks.value_check import ValueCheckResult, compute_layer_errors, find_first_wrong_node
from ttsconform.suites.execution.backend_context import BackendContext
from ttsconform.suites.execution.timing import time_first_checked_run

MAX_INTERMEDIATE_BYTES = 2**31
MAX_LAYER_ERROR_WEIGHT_BYTES = 2**26
LAYER_ERROR_POINT_COUNT = 24


def locate_failing_node(context: BackendContext, workload: Workload, stage_check: ValueCheckResult) -> None:
    """Add to the failed `stage_check` the first node whose output is wrong for its own inputs."""
    graph = workload.graph
    if sum(graph.specs[node.output].nbytes for node in graph.nodes) >= MAX_INTERMEDIATE_BYTES:
        return
    contracts, tensors = _read_node_outputs(context, workload, graph.nodes)
    first_wrong = find_first_wrong_node(workload, contracts, tensors)
    if not first_wrong:
        stage_check.diagnosis = "all its ops pass alone: suspect fusion, reused memory or a race"
        return
    node, node_check = first_wrong
    stage_check.failing_op = node.op
    stage_check.range_overflow = node_check.range_overflow
    stage_check.diagnosis = f"the first wrong node is {node.output} ({node.op}): {node_check.diagnosis}"


def measure_layer_errors(context: BackendContext, workload: Workload, stage_check: ValueCheckResult) -> None:
    """Add to `stage_check` the relative error at evenly spaced nodes, if the stage is small."""
    graph = workload.graph
    if graph.weight_bytes >= MAX_LAYER_ERROR_WEIGHT_BYTES:
        return
    step = max(1, len(graph.nodes) // LAYER_ERROR_POINT_COUNT)
    _, tensors = _read_node_outputs(context, workload, graph.nodes[::-step])
    stage_check.layer_errors = compute_layer_errors(workload, tensors)


def _read_node_outputs(
    context: BackendContext, workload: Workload, nodes: Sequence[Node]
) -> tuple[list[Contract], dict[str, Array]]:
    graph = workload.graph
    output_names = tuple(name for node in nodes for name in node.outputs)
    instrumented_graph = Graph(graph.inputs, graph.weights, graph.nodes, output_names)
    timing = time_first_checked_run(
        context, Workload(instrumented_graph, workload.sources, mode=workload.mode)
    )
    return timing.contracts, context.supervisor.read()
