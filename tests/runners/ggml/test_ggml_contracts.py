"""Stock ggml's shape thresholds, emulated: no release's choice of arithmetic is a false alarm."""

from types import SimpleNamespace

import pytest
from helpers.op_samples import build_node_graph

from ttsconform.fixtures.ops.sources import load_values
from ttsconform.runners.ggml.contracts import F16_OPERANDS, F16_SUMS, F32, GgmlTraits, list_contracts
from ttsconform.suites.cases.workload import Workload
from ttsconform.suites.checks.value_check import check_op_output
from ttsconform.suites.execution.contract_probe import ContractProbe
from ttsconform.tools.scorecard.arithmetic import multiply_with_f16_accumulator
from ttsconform.tools.scorecard.engine import round_to_f16

METAL = GgmlTraits("metal", "", frozenset())
COOPMAT2 = GgmlTraits("vulkan", "fp16: 1 | matrix cores: NV_coopmat2", frozenset())
PRODUCTS = {
    F32: lambda x, weight: x @ weight.T,
    F16_OPERANDS: lambda x, weight: round_to_f16(x) @ round_to_f16(weight).T,
    F16_SUMS: lambda x, weight: multiply_with_f16_accumulator(round_to_f16(x), round_to_f16(weight).T),
}


class EmulatedSupervisor(SimpleNamespace):
    def load(self, graph, sources, mode="", keep_loaded=False):
        inputs = [load_values(sources[name], graph.specs[name]) for name in graph.nodes[0].inputs]
        self.outputs = {graph.outputs[0]: self.multiply(*inputs)}

    def read(self):
        return self.outputs

    def run(self, extra_timeout_seconds=0):
        pass

    resume = run


@pytest.mark.parametrize(
    ("traits", "column_count", "term_count", "arithmetic"),
    [
        (METAL, 9, 31, F32),
        (METAL, 9, 32, F16_OPERANDS),
        (COOPMAT2, 4, 1024, F32),
        (COOPMAT2, 5, 1024, F16_SUMS),
    ],
)
def test_the_probe_finds_the_arithmetic_in_use(traits, column_count, term_count, arithmetic):
    workload = Workload(build_node_graph("linear", [(column_count, term_count), (64, term_count)]))
    graph = workload.graph
    declared = list_contracts(traits, graph, graph.nodes[0])
    supervisor = EmulatedSupervisor(multiply=PRODUCTS[arithmetic], declared_contracts=[declared])
    (contract,) = ContractProbe(supervisor).detect_contracts(graph, mode="")
    assert contract == arithmetic
    supervisor.load(graph, workload.sources)
    assert not check_op_output(workload, contract, supervisor.read()[graph.outputs[0]]).problem
