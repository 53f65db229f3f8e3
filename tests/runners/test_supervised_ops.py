"""Every op on PyTorch and ONNX Runtime, through the supervisor."""

import pytest
from helpers.op_samples import build_sample_graph

from ttsconform.fixtures.ops.schemas import OPS
from ttsconform.runners.isolation.supervisor import Supervisor
from ttsconform.runners.registry import BUILT_IN_BACKENDS, select_backends
from ttsconform.suites.cases.workload import Workload
from ttsconform.suites.checks.value_check import check_op_output


@pytest.fixture(scope="module", params=["torch-cpu", "ort-cpu"])
def supervisor(request):
    (backend,) = select_backends(request.param, BUILT_IN_BACKENDS)
    supervisor = Supervisor(backend, timeout_seconds=60)
    yield supervisor
    supervisor.stop()


@pytest.mark.parametrize("op", OPS)
def test_op_matches_oracle_on_irregular_shapes(supervisor, op):
    weight_types = supervisor.backend.weight_types if "weight" in OPS[op].inputs else ["f32"]
    for seed in range(6):
        for weight_type in weight_types:
            graph = build_sample_graph(op, seed, batch=seed % 3 == 0).with_weight_type(weight_type)
            workload = Workload(graph)
            (contract,) = supervisor.load(graph, workload.sources)
            supervisor.run(count=2, max_seconds=1)
            assert check_op_output(workload, contract, supervisor.read()["y"]).problem == "", graph
