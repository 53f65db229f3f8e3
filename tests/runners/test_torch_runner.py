"""Device selection and contracts of the PyTorch runner."""

import pytest
import torch
from helpers.op_samples import build_sample_graph

from ttsconform.runners.protocol import Unavailable
from ttsconform.runners.torch import create


@pytest.mark.parametrize(
    ("hip_version", "cuda_version", "requested_kind"), [("7.2", None, "cuda"), (None, "13.0", "rocm")]
)
def test_build_for_other_vendor_is_unavailable(monkeypatch, hip_version, cuda_version, requested_kind):
    monkeypatch.setattr(torch.version, "hip", hip_version)
    monkeypatch.setattr(torch.version, "cuda", cuda_version)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(Unavailable, match=f"(?i)not a {requested_kind} build"):
        create(requested_kind)


def test_contract_follows_fp32_precision_setting():
    runner = create("cpu")
    graph = build_sample_graph("linear", 0)
    assert runner.contract(graph, graph.nodes[0]).operand == "f32"
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"
    try:
        assert runner.contract(graph, graph.nodes[0]).operand == "bf16"
    finally:
        torch.backends.mkldnn.matmul.fp32_precision = "none"
