"""The cases of a user's ONNX file, on real engines and on one with injected faults."""

import os
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from helpers.onnx_support import FAULTY_BACKEND, build_model, check_model, create_signal, list_failures

from ttsconform.runners.backends import Backend
from ttsconform.runners.registry import list_backends, select_backends
from ttsconform.suites.api import ConformanceRun
from ttsconform.suites.cases.tiers import TIERS
from ttsconform.suites.checks.audio_distance import compute_spectral_distance

# This provider claims no node and makes no connection, so every node falls back to the CPU.
FALLBACK_BACKEND = Backend(
    "fallback",
    "ttsconform.runners.ort.runner:OrtRunner",
    options={"provider_name": "AzureExecutionProvider"},
    native_formats=("onnx",),
)
FLOAT_NODES = """
    loud1 = Conv<pads=[3, 1], dilations=[2], group=2>(x, kernel)
    loud2 = ConvTranspose<strides=[3], pads=[2, 1]>(x, kernel)
    loud3 = MatMul(x, matrix)
    loud4 = LayerNormalization(x, row)
    loud5 = Softmax(x)
    loud6 = CumSum(x, two)
    loud7 = Resize<mode="linear">(x, "", scales)
    loud8, h = LSTM<hidden_size=2, direction="bidirectional">(steps, lstm_w, lstm_r)
    loud9 = STFT(signal, two, row)
    loud10 = com.microsoft.FastGelu(x, row)
    loud11 = com.microsoft.SkipLayerNormalization(x, x, row, row)
    loud12 = ReduceMean(x, axes)
    loud13 = Atan(x)
    loud14 = Sin(x)
    loud15 = Loop<body=b (int64 i, bool c, float[1, 4, 9] s) => (bool d, float[1, 4, 9] t) {
        d = Identity(c) u = Tanh(s) t = Add(u, x) }>(two, "", x)
    loud16 = If<then_branch=p () => (float[1, 4, 9] v) { v = Exp(x) },
        else_branch=q () => (float[1, 4, 9] w) { w = Neg(x) }>(flag)
    loud17 = InstanceNormalization(x, bias, bias)
    loud18 = com.microsoft.FusedMatMul<alpha=0.5, transB=1>(x, matrix)
    loud19 = Gemm<transB=1, alpha=2.0>(matrix, matrix, row)
    steps = Transpose<perm=[1, 0, 2]>(x)
    signal = Reshape(x, signal_shape)
    y = Add(x, x)
"""
WEIGHTS = {
    "kernel": (4, 2, 3),
    "matrix": (9, 9),
    "row": (9,),
    "bias": (4,),
    "lstm_w": (2, 8, 9),
    "lstm_r": (2, 8, 2),
    "two": np.int64(2),
    "axes": np.array([2]),
    "flag": np.True_,
    "scales": np.array([1, 1, 3], np.float32),
    "signal_shape": np.array([1, 36, 1]),
}
HALF_NAN_NODES = """
    h = Cast<to=10>(x) small = Mul(h, tiny) square = Mul(small, small)
    row = Gather(square, index) column = Gather(row, index) ratio = Div(column, column)
    bent = Tanh(ratio) y = Cast<to=1>(bent)
"""


@pytest.fixture(scope="module")
def run():
    backends = [select_backends(name, list_backends())[0] for name in ("ort-cpu", "openvino-cpu")]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
        runs = {
            backend.name: ConformanceRun([backend], TIERS["smoke"], skips_timing=True, timeout_seconds=60)
            for backend in (*backends, FAULTY_BACKEND, FALLBACK_BACKEND)
        }
        yield runs
        for each in runs.values():
            each.close()


@pytest.fixture
def check(run, tmp_path):
    return lambda name, model, inputs=None, **options: check_model(
        run[name], name, tmp_path, model, inputs or create_signal(), **options
    )


def test_every_node_passes_on_a_correct_engine(check):
    results = check("ort-cpu", build_model(FLOAT_NODES, **WEIGHTS))
    assert not list_failures(results)
    assert sum(result.call_count for result in results.values() if result.op) == 22
    assert all(result.accuracy.checked_count for result in results.values())


def test_mild_fault_is_named_at_each_op_type_and_nowhere_else(check):
    results = check("faulty", build_model(FLOAT_NODES, **WEIGHTS))
    failures = list_failures(results)
    assert failures.pop("whole")[1].startswith("its node loud1 (Conv) is wrong")
    named = {(verdict, message.partition(":")[0]) for verdict, message in failures.values()}
    assert named == {("wrong", f"loud{number}") for number in range(1, 20)}


@pytest.mark.parametrize(("name", "is_wrong"), [("right", False), ("loud", True)])
def test_large_convolution_and_elementwise_node_are_checked(check, name, is_wrong):
    nodes = f"{name}1 = Conv<pads=[3, 3]>(x, kernel, bias) {name}2 = Sin({name}1) y = Neg({name}2)"
    model = build_model(nodes, "(float[1, 48, T] x) => (float[] y)", kernel=(70, 48, 7), bias=(70,))
    results = check("faulty", model, create_signal(1000, 48))
    assert set(list_failures(results)) == ({"Conv", "Sin", "whole"} if is_wrong else set())
    assert results["Conv"].accuracy.checked_count == results["Sin"].accuracy.checked_count == 70_000


@pytest.mark.parametrize("backend_name", ["ort-cpu", "openvino-cpu"])
def test_unsorted_model_with_noise_and_rounding_passes(check, backend_name):
    nodes = """y = Add(r, n) r = Round(c) c = Conv<group=2>(x, kernel) n = RandomNormalLike(c)"""
    assert not list_failures(check(backend_name, build_model(nodes, kernel=(4, 2, 3)), create_signal(300)))


def test_openvino_approximations_pass(check):
    model = build_model("wide = Mul(x, gain) e = Erf(x) s = Softplus(wide) y = Add(e, s)", gain=np.float32(6))
    assert not list_failures(check("openvino-cpu", model, create_signal(2000)))


def test_large_logits_do_not_hide_a_softmax_fault(check):
    model = build_model(
        "logits = Add(x, offset) loud = Softmax(logits) y = Neg(loud)", offset=np.float32(1e6)
    )
    assert set(list_failures(check("faulty", model))) == {"Softmax", "whole"}


def test_integer_arithmetic_and_sequences_are_checked(check):
    nodes = """
        q, scale, zero = DynamicQuantizeLinear(x)
        m = MatMulInteger(q, levels, zero) c = ConvInteger(q, taps, zero)
        f = Cast<to=1>(m) s = SequenceConstruct(f, x) y = ConcatFromSequence<axis=0>(s)
    """
    levels = np.random.default_rng(0).integers(255, size=(9, 9), dtype=np.uint8)
    assert not list_failures(
        check("ort-cpu", build_model(nodes, levels=levels, taps=levels[:3, :8].reshape(3, 4, 2)))
    )


def test_nan_fails_at_its_origin_with_verified_advice(check):
    results = check("ort-cpu", build_model(HALF_NAN_NODES, tiny=np.float16(1e-5), index=np.int64(0)))
    assert set(list_failures(results)) == {"whole"}
    whole = results["whole"]
    assert (whole.verdict, whole.failing_op) == ("wrong", "Div")
    assert "from ratio (Div) on" in whole.message
    assert "which gave finite outputs: row, column, ratio" in whole.diagnosis


def test_nan_that_only_the_whole_graph_gives_is_located(check):
    nodes = """h = Cast<to=10>(x) f = Cast<to=1>(h) level = Cosh(f) invalid = Sqrt(level)
        a = Tanh(invalid) b = Sin(a) c = Add(b, level) y = Neg(c)"""
    whole = check("faulty", build_model(nodes))["whole"]
    assert (whole.verdict, whole.failing_op) == ("wrong", "Sqrt")
    assert "finite when the nodes run alone" in whole.message


def test_infinity_that_does_not_reach_an_output_passes(check):
    assert not list_failures(
        check("ort-cpu", build_model("d = Div(x, zero) y = Atan(d)", zero=np.float32(0)))
    )


def test_crashing_node_is_named_and_later_nodes_are_checked(check):
    failures = list_failures(
        check("faulty", build_model("a = Sin(x) abort = Cos(a) loud = Tanh(abort) y = Neg(loud)"))
    )
    assert {key: verdict for key, (verdict, _) in failures.items()} == {
        "Cos": "crash",
        "Tanh": "wrong",
        "whole": "crash",
    }
    assert failures["Cos"][1].startswith("abort: ")


def test_node_without_a_reference_is_not_a_pass(check):
    results = check(
        "ort-cpu", build_model("i = com.microsoft.Inverse(matrix) y = MatMul(x, i)", matrix=(9, 9))
    )
    assert {key: verdict for key, (verdict, _) in list_failures(results).items()} == {
        "Inverse": "not-run",
        "whole": "not-run",
    }


@pytest.mark.parametrize("tail", ["y = Neg(fused)", "k = Round(f) y = Add(fused, k)"])
def test_wrong_optimizer_is_named_with_its_nodes(check, tail):
    model = build_model(f"f = Flatten<axis=2>(x) g = Gemm(f, matrix) fused = Relu(g) {tail}", matrix=(9, 9))
    results = check("faulty", model)
    assert set(list_failures(results)) == {"whole"}
    assert "the optimizer GemmActivationFusion:" in results["whole"].diagnosis
    assert results["whole"].diagnosis.endswith("It rewrites g, fused")


def test_optimizer_that_prevents_loading_is_named(check):
    whole = check("faulty", build_model("unloadable = Sin(x) y = Neg(unloadable)"))["whole"]
    assert whole.verdict == "crash"
    assert "the optimizer ConstantFolding:" in whole.diagnosis


@pytest.mark.parametrize(("name", "failed_keys"), [("fresh", set()), ("stale", {"history"})])
def test_history_fault_needs_several_inputs_on_one_session(check, name, failed_keys):
    model = build_model(f"n = RandomNormalLike(x) {name} = Add(x, n) y = Tanh({name})")
    results = check("faulty", model, [create_signal(9), create_signal(40)])
    assert set(list_failures(results)) == failed_keys
    assert ("resident memory" if name == "fresh" else "inputs 1, after 2 other runs") in results[
        "history"
    ].message


def test_nodes_on_the_cpu_are_named_without_shape_arithmetic(check):
    results = check("fallback", build_model("s = Shape(x) a = Sin(x) y = Expand(a, s)"))
    assert list_failures(results) == {"whole": ("fallback", "2 nodes run on the CPU: a, y")}


def test_variant_names_where_the_error_enters_and_the_fix(check):
    build = partial(
        build_model,
        signature="(float[1, 1, T] x) => (float[] y)",
        step=np.float32(0.02),
        big=np.float32(3000),
    )
    original = build("p = Mul(x, step) phase = Add(p, big) y = Sin(phase)")
    variant = build("p = Mul(x, step) level = Round(p) phase = Add(level, big) y = Sin(phase)")
    inputs = {"x": np.arange(4096.0).reshape(1, 1, -1)}
    assert not list_failures(check("ort-cpu", original, inputs, original=original))
    against = check("ort-cpu", variant, inputs, original=original)["against"]
    assert against.verdict == "wrong"
    assert "grows most at y " in against.message
    assert "keep these 2 nodes in f32" in against.diagnosis
    assert against.audio.reference != against.audio.backend
    assert [name for name, _ in against.layers] == ["p", "phase", "y"]


def test_spectral_distance_tolerates_phase_and_duration_but_not_gain():
    def synthesize(sample_count, phase=0.0):
        times = np.arange(sample_count)
        return np.hanning(sample_count) * sum(
            np.sin(0.05 * k * times + k * k * phase) / k for k in range(1, 40)
        )

    reference = synthesize(24_000)
    assert compute_spectral_distance(synthesize(26_000, phase=1.0), reference, 24_000) < 0.5
    assert compute_spectral_distance(2 * reference, reference, 24_000) > 3
    assert compute_spectral_distance(reference[:5000], reference, 24_000) == np.inf


def test_long_stft_passes_and_is_timed(tmp_path):
    weights = {"hop": np.int64(5), "window": np.hanning(20).astype(np.float32)}
    model = build_model("y = STFT(x, hop, window)", "(float[1, T, 1] x) => (float[] y)", **weights)
    with ConformanceRun(select_backends("ort-cpu", list_backends()), TIERS["smoke"]) as timed_run:
        results = check_model(timed_run, "ort-cpu", tmp_path, model, create_signal(1, 48_000))
    assert {result.verdict for result in results.values()} <= {"pass", "slow", "noisy"}
    assert results["STFT"].time_ms and results["STFT"].ceiling_ms
