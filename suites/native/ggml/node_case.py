"""One recorded ggml node, checked on the inputs that it really got."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import override

from ttsconform.fixtures.native.ggml.graph import decode_payload
from ttsconform.fixtures.native.ggml.movement import SORTING_OPS, resolve_ties
from ttsconform.fixtures.native.ggml.oracle import (
    bound_cpu_reference,
    evaluate_last_node,
    has_oracle,
    load_inputs,
)
from ttsconform.fixtures.native.ggml.tensor import Extent, decode_bytes
from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.graph import Graph
from ttsconform.fixtures.ops.oracle import ExpectedValue
from ttsconform.fixtures.ops.precision import Contract
from ttsconform.suites.cases.workload import Workload
from ttsconform.suites.checks.value_check import ValueCheckResult
from ttsconform.suites.execution.backend_context import BackendContext
from ttsconform.suites.execution.native_case import NativeCase
from ttsconform.suites.native.ggml.comparison import check_tensor
from ttsconform.suites.native.ggml.ramp_steps import list_size_ramps


@dataclass(eq=False, kw_only=True)
class NodeCase(NativeCase):
    """Its reference is the float64 oracle, or `cpu_output` if the op has none."""

    cpu_output: tuple[Extent, ...] = ()

    @override
    def compute_expected_outputs(
        self, workload: Workload, contracts: Sequence[Contract]
    ) -> dict[str, ExpectedValue]:
        graph = decode_payload(workload.graph)
        node = graph.tensors[-1]
        (name,) = workload.graph.outputs
        if has_oracle(node):
            return {name: evaluate_last_node(graph, contracts[0])}
        values = decode_bytes(node, graph.load_bytes(self.cpu_output, node.nbytes))
        return {name: bound_cpu_reference(node, values, contracts[0])}

    @override
    def check_outputs(
        self,
        context: BackendContext,
        workload: Workload,
        contracts: Sequence[Contract],
        outputs: Mapping[str, Array],
    ) -> ValueCheckResult:
        ((name, expected),) = self.compute_expected_outputs(workload, contracts).items()
        if self.op in SORTING_OPS:
            graph = decode_payload(workload.graph)
            indices = resolve_ties(graph.tensors[-1], load_inputs(graph)[0], expected.value, outputs[name])
            expected = expected._replace(value=indices.astype(expected.value.dtype))
        return check_tensor(outputs[name], expected)

    @override
    def list_size_ramps(self, workload: Workload) -> list[list[Graph]]:
        return list_size_ramps(decode_payload(workload.graph))
