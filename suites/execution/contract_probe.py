"""Detects which of a node's declared contracts the engine uses at that node's shape."""

from collections.abc import Sequence

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.graph import BLOCKS, Graph
from ttsconform.fixtures.ops.precision import Contract
from ttsconform.fixtures.ops.seeding import create_seeded_sources
from ttsconform.runners.isolation.process import FATAL_VERDICTS, WorkerFailure
from ttsconform.runners.isolation.supervisor import Supervisor
from ttsconform.suites.cases.probes import create_exact_sources
from ttsconform.suites.cases.workload import Workload, compute_signature
from ttsconform.suites.checks.value_check import measure_sample_error

PROBE_SEED = 7919  # no case uses it, so no bound follows from the results that it checks
# A stricter contract must fit with this margin, because the case's inputs differ from the probe's.
MAX_PROBE_ERROR_RATIO = 0.6


class ContractProbe:
    """Runs probes on one backend, once for each signature and mode."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._detected: dict[tuple[bytes, str], Contract] = {}

    def detect_contracts(self, graph: Graph, mode: str, extra_timeout_seconds: float = 0) -> list[Contract]:
        """Return the contract in use for each node of the loaded `graph`, which stays loaded."""
        contracts = []
        for node, candidates in zip(graph.nodes, self._supervisor.declared_contracts, strict=True):
            if len(candidates) == 1 or node.native:
                contracts.append(candidates[-1])
                continue
            node_graph = graph.extract_node(node)
            key = (compute_signature(node_graph), mode)
            if key not in self._detected:
                self._detected[key] = self._probe_node(node_graph, mode, candidates, extra_timeout_seconds)
            contracts.append(self._detected[key])
        return contracts

    def _probe_node(
        self, graph: Graph, mode: str, candidates: Sequence[Contract], extra_timeout_seconds: float
    ) -> Contract:
        (node,) = graph.nodes
        seeded = Workload(graph, create_seeded_sources(graph, PROBE_SEED), mode=mode)
        try:
            actual = self._run_probe(seeded, extra_timeout_seconds)
            detected = next(
                (
                    each
                    for each in candidates
                    if measure_sample_error(seeded, each, actual) <= MAX_PROBE_ERROR_RATIO
                ),
                candidates[-1],
            )
            is_quantized = BLOCKS[graph.get_weight_type(node)].value_count > 1
            if detected == candidates[0] or is_quantized or not node.schema.is_matrix_product:
                return detected
            # No format rounds these inputs or their sums, so an error here is no evidence of a narrow one.
            exact = Workload(graph, create_exact_sources(graph), mode=mode)
            actual = self._run_probe(exact, extra_timeout_seconds)
            return detected if measure_sample_error(exact, candidates[0], actual) <= 1 else candidates[0]
        except WorkerFailure as failure:
            if failure.verdict in (*FATAL_VERDICTS, "wrong", "not-run"):
                failure.node_index = None  # it indexes the probe's graph, not the case's
                raise
            return candidates[-1]  # the engine declines the node alone, so any of them may apply

    def _run_probe(self, workload: Workload, extra_timeout_seconds: float) -> Array:
        self._supervisor.load(workload.graph, workload.sources, workload.mode, keep_loaded=True)
        self._supervisor.run(extra_timeout_seconds=extra_timeout_seconds)
        outputs = self._supervisor.read()
        self._supervisor.resume()
        return outputs[workload.graph.outputs[0]]
