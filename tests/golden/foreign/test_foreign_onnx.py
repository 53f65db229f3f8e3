"""The ONNX recorder. It covers a node only if our op gives the same values, so these test semantics."""

import json

import numpy as np
import onnx
import onnx.parser
import pytest
from helpers.cli_runner import run_cli_in_process
from helpers.doc_examples import run_example

from ttsconform.golden.store import open_golden
from ttsconform.suites.api.run_config import collect_cases
from ttsconform.suites.cases.tiers import TIERS

X = np.random.default_rng(0).normal(size=(1, 4, 9))
WEIGHT_SHAPES = {"kernel": (4, 2, 4), "matrix": (9, 9), "row": (9,), "bias": (4,)}
NEGATION_CHAIN = " ".join(f"n{step + 1} = Neg(n{step})" for step in range(200))


@pytest.fixture
def record_nodes(tmp_path):
    def record_graph(nodes, inputs=None, use_external_data=False):
        model = onnx.parser.parse_model(
            f'<ir_version: 10, opset_import: ["": 23]> g (float[1, 4, T] x) => (float[] y) {{ {nodes} }}'
        )
        rng = np.random.default_rng(1)
        model.graph.initializer.extend(
            onnx.numpy_helper.from_array(rng.normal(size=shape).astype(np.float32), name)
            for name, shape in WEIGHT_SHAPES.items()
        )
        onnx.save(
            model, tmp_path / "my modèle.onnx", save_as_external_data=use_external_data, size_threshold=0
        )
        (tmp_path / "in.json").write_text(json.dumps(inputs or {"x": X.tolist()}), "utf-8-sig")
        options = ["--onnx", tmp_path / "my modèle.onnx", "--inputs", tmp_path / "in.json"]
        return run_cli_in_process(tmp_path, "record", *options, "--out", tmp_path / "golden")

    return record_graph


def list_recorded_ops(result):
    assert result.exit_status == 0, result.output
    return [recording.op for recording in open_golden(result.directory / "golden").manifest.recordings]


@pytest.mark.parametrize(
    ("nodes", "op"),
    [
        ("y = Conv<group=2, strides=[2], dilations=[2], pads=[3, 1]>(x, kernel, bias)", "conv1d"),
        ('y = Conv<group=2, auto_pad="SAME_UPPER">(x, kernel)', "conv1d"),
        ('y = Conv<group=2, auto_pad="SAME_LOWER">(x, kernel)', "conv1d"),
        ("y = ConvTranspose<strides=[2], pads=[2, 1], output_padding=[1]>(x, kernel)", "conv_transpose1d"),
        ('y = ConvTranspose<strides=[3], auto_pad="SAME_UPPER">(x, kernel)', "conv_transpose1d"),
        ("t = Transpose(matrix) y = MatMul(x, t)", "linear"),
        ("f = Flatten<axis=2>(x) y = Gemm<transB=1>(f, matrix, row)", "linear"),
        ("i = ArgMax<axis=2>(x) y = Gather(matrix, i)", "embedding"),
        ("y = LayerNormalization(x, row)", "layer_norm"),
        ("y = RMSNormalization(x, row)", "rms_norm"),
        ("y = Mul(row, x)", "mul"),
        ("y = Gelu(x)", "gelu"),
        ("y = LeakyRelu(x)", "leaky_relu"),
        ("a = Constant<value_float=-0.5>() b = Constant<value_float=0.5>() y = Clip(x, a, b)", "clamp"),
    ],
)
def test_supported_node_is_recorded(record_nodes, nodes, op):
    assert list_recorded_ops(record_nodes(nodes)) == [op]


def test_unpadded_strided_convolution_gives_cases(record_nodes):
    nodes = "y = Conv<group=2, strides=[5], dilations=[9]>(x, kernel)"
    result = record_nodes(nodes, {"x": np.ones((1, 4, 605)).tolist()})
    cases = collect_cases([open_golden(result.directory / "golden")], TIERS["smoke"])
    assert {"Conv", "conv1d"} <= {case.op for case in cases if case.workloads}


def test_external_weights_are_read(record_nodes):
    assert list_recorded_ops(record_nodes("y = MatMul(x, matrix)", use_external_data=True)) == ["linear"]


def test_subgraph_and_sequence_span_segments(record_nodes):
    branch = "g () => (float[1, 4, 9] z) { z = Add(x, n200) }"
    result = record_nodes(
        f"s = SequenceConstruct(x) n0 = Neg(x) {NEGATION_CHAIN} c = Constant<value=bool {{1}}>() "
        f"b = If<then_branch={branch}, else_branch={branch}>(c) "
        "j = ConcatFromSequence<axis=0>(s) y = Add(b, j)"
    )
    assert list_recorded_ops(result) == ["add"]


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = MatMul(x, bias)", "CPU provider cannot run it"),
        ("y = Sin(x)", "No node maps to a portable case"),
    ],
)
def test_model_without_portable_cases_is_still_recorded(record_nodes, nodes, message):
    result = record_nodes(nodes)
    assert list_recorded_ops(result) == []
    assert message in result.output


@pytest.mark.parametrize(
    ("nodes", "inputs", "message"),
    [
        ("y = Tanh(x)", {"z": [1]}, "the model takes the inputs ['x'], and was given ['z']"),
        ("y = Tanh(x)", {"x": [[1, 2]]}, "has the shape [1, 2], and the model takes [1, 4, 'any']"),
        ("y = Tanh(x)", {"x": "words"}, "is not a tensor of the model's type"),
        ("y = Add(x, y)", None, "its nodes form a cycle"),
        ("y = Add(x, z)", None, "nothing produces the tensor 'z'"),
    ],
)
def test_invalid_input_is_reported_and_leaves_no_golden(record_nodes, nodes, inputs, message):
    result = record_nodes(nodes, inputs)
    assert result.exit_status == 2
    assert message in result.output
    assert not list(result.directory.glob("golden*"))


@pytest.mark.parametrize(
    ("x", "message"), [(X, "as an ONNX model"), (np.array([{}]), "as named inputs")], ids=["model", "pickle"]
)
def test_unreadable_file_is_reported(tmp_path, x, message):
    (tmp_path / "m.onnx").write_text("not a model")
    np.savez(tmp_path / "in.npz", x=x)
    options = ["--onnx", tmp_path / "m.onnx", "--inputs", tmp_path / "in.npz"]
    result = run_cli_in_process(tmp_path, "record", *options, "--out", tmp_path / "golden")
    assert result.exit_status == 2
    assert message in result.output


def test_documentation_example(tmp_path):
    result = run_example(tmp_path, "own-models.md", "ONNX")
    assert result.exit_status == 0, result.output
    assert result.get_verdicts() == {"pass"}
    assert "3,845 of 3,845 nodes (100%)" in result.output
