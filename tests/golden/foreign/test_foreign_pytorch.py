"""The PyTorch recorder. It covers a call only if our op gives the same values, so these test semantics."""

import pytest
import torch
from helpers.doc_examples import run_example
from torch import nn
from torch.nn import functional as F

from ttsconform.fixtures.errors import InputError
from ttsconform.golden.foreign.pytorch import record_module
from ttsconform.golden.store import open_golden
from ttsconform.suites.cases.catalog import generate_cases
from ttsconform.suites.cases.tiers import TIERS


@pytest.fixture
def record_calls(tmp_path):
    def record_forward(model, *inputs):
        with record_module(model, tmp_path / "golden") as coverage:
            model(*inputs)
        return coverage, open_golden(tmp_path / "golden")

    torch.manual_seed(0)
    return record_forward


class FunctionModule(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.weight = nn.Parameter(torch.randn(16, 16))

    def forward(self, x):
        return self.function(x.tanh(), self.weight)


def compute_attention(x, key_count=6, **options):
    q = x.reshape(1, 4, 6, 4)
    k = q[:, :2].repeat(1, 1, 2, 1)[:, :, :key_count]
    return F.scaled_dot_product_attention(q, k, k.flip(2), enable_gqa=True, **options)


CAUSAL_MASK = torch.ones(6, 9, dtype=torch.bool).tril(3)
SUPPORTED_CALLS = {
    "linear": [F.linear, lambda x, w: x @ w, lambda x, w: torch.addmm(w[0], x, w)],
    "conv1d": [lambda x, w: F.conv1d(x[None], w[:4, :9].reshape(4, 3, 3), None, 2, 1, 2, 2)],
    "conv_transpose1d": [lambda x, w: F.conv_transpose1d(x[None], w[:6].reshape(6, 4, 4), None, 2, 1, 1)],
    "embedding": [lambda _, w: F.embedding(torch.tensor([[3, 1]]), w)],
    "layer_norm": [lambda x, w: F.layer_norm(x, (16,), w[0], w[1]), lambda x, _: F.layer_norm(x, (16,))],
    "rms_norm": [lambda x, w: F.rms_norm(x, (16,), w[0])],
    "attention": [
        lambda x, _: compute_attention(x, is_causal=True),
        lambda x, _: compute_attention(x, 9, attn_mask=CAUSAL_MASK),
        lambda x, _: compute_attention(x, 9, attn_mask=torch.where(CAUSAL_MASK.triu(1), 0.0, -torch.inf)),
    ],
    "add": [lambda x, w: w[0] + x, lambda x, _: x.add_(x.flip(0))],
    "scale": [lambda x, _: x * 0.5],
    "leaky_relu": [lambda x, _: x.relu_(), lambda x, _: F.leaky_relu(x, 0.2)],
    "clamp": [lambda x, _: x.clamp(-0.5, 0.5)],
}


@pytest.mark.parametrize(
    ("op", "function"),
    [(op, function) for op, functions in SUPPORTED_CALLS.items() for function in functions],
)
def test_supported_call_is_recorded_with_a_length_sweep(record_calls, op, function):
    _, golden = record_calls(FunctionModule(function), torch.randn(6, 16))
    assert [recording.op for recording in golden.manifest.recordings] == ["tanh", op]
    cases = generate_cases(golden, TIERS["smoke"])
    (sweep,) = (case for case in cases if (case.op, case.kind) == (op, "ladder"))
    output_bytes = [workload.graph.specs[workload.graph.outputs[0]].nbytes for workload in sweep.workloads]
    assert output_bytes[-1] > 8 * output_bytes[0]


@pytest.mark.parametrize(
    ("function", "expected_text"),
    [
        (lambda x, _: compute_attention(x), "scaled_dot_product_attention (not causal)"),
        (lambda x, _: compute_attention(x, is_causal=True, scale=3), "(scaled otherwise)"),
        (lambda x, _: x @ x.T, "mm (by an activation)"),
        (lambda x, w: F.conv2d(x[None, None], w[None, None, :2, :2]), "convolution (2-D)"),
        (lambda x, _: F.gelu(x, approximate="tanh"), "gelu (approximate)"),
        (lambda x, _: x + torch.full_like(x, -torch.inf), "add (with infinity"),
        (lambda x, _: torch.linalg.svdvals(x), "at most"),
    ],
)
def test_unsupported_call_is_listed(record_calls, function, expected_text):
    coverage, golden = record_calls(FunctionModule(function), torch.randn(6, 16))
    assert expected_text in str(coverage)
    assert len(golden.manifest.recordings) == 1


def test_covered_fraction_counts_unsupported_calls(record_calls):
    model = nn.Sequential(nn.Linear(8, 4, bias=False), nn.LSTM(4, 2))
    coverage, _ = record_calls(model, torch.randn(5, 8))
    linear_flops = 2 * 5 * 8 * 4
    lstm_flops = 2 * 5 * 8 * (4 + 2)
    assert coverage.covered_fraction == pytest.approx(linear_flops / (linear_flops + lstm_flops))


@pytest.mark.parametrize(
    ("function", "expected_flops"),
    [
        (lambda x, w: x @ w, 2 * 6 * 16 * 16),
        (lambda x, w: torch.addmm(w[0], x, w, alpha=2), 2 * 6 * 16 * 16),
        (lambda x, w: torch.bmm(x[None], w[None]), 2 * 6 * 16 * 16),
        (lambda x, w: torch.empty(1, 6, 16).baddbmm_(x[None], w[None], beta=0), 2 * 6 * 16 * 16),
        (lambda x, w: F.conv1d(x, w[:4, :9].reshape(4, 3, 3), groups=2), 2 * (4 * 14) * (3 * 3)),
        (lambda x, w: F.conv_transpose1d(x, w[:6].reshape(6, 4, 4), stride=2), 2 * (6 * 16) * (4 * 4)),
    ],
)
def test_product_counts_two_flops_per_multiply_add(record_calls, function, expected_flops):
    x = torch.randn(6, 16)
    coverage, _ = record_calls(FunctionModule(function), x)
    assert coverage.total_flops == x.numel() + expected_flops  # FunctionModule also applies tanh


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_largest_call_of_a_signature_is_kept_with_its_input(record_calls, dtype):
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)), nn.ReLU(inplace=True)).to(dtype)
    model[1].weight.data *= 100
    x = torch.randn(3, 4, dtype=dtype)
    _, golden = record_calls(model, x)
    linear, relu = golden.manifest.recordings
    assert (linear.name, linear.call_count) == ("1", 3)
    for recording, preceding_layers in ((linear, model[:1]), (relu, model[:3])):
        recorded_input = golden.tensor(recording.tensors[recording.graph.nodes[0].inputs[0]])
        assert recorded_input.tolist() == preceding_layers(x).tolist()


def test_failure_leaves_no_golden_and_no_hook(record_calls, tmp_path):
    with pytest.raises(InputError, match="made no call that an op schema covers"):
        record_calls(nn.Sigmoid(), torch.randn(3))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        record_calls(nn.Linear(4, 4), torch.randn(3))
    assert not list(tmp_path.iterdir())
    assert nn.Linear(2, 2)(torch.ones(2)).requires_grad


def test_documentation_example(tmp_path):
    result = run_example(tmp_path, "own-models.md", "PyTorch")
    assert result.exit_status == 0, result.output
    assert {case["op"] for case in result.get_results()} == {"conv1d", "gelu", "conv_transpose1d"}
