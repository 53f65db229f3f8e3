"""The ggml runner against the oracle, on the build in TTSCONFORM_GGML_LIB."""

import subprocess
import sys

import numpy as np
import pytest
from helpers.ggml_fork import (
    GGML_LIBRARY_DIRECTORY,
    LEAK_CHECK_SOURCE,
    build_fork,
    requires_compiler,
    requires_ggml_build,
)
from helpers.op_samples import build_node_graph, build_sample_graph

from ttsconform.fixtures.ops.graph import BLOCKS, Graph, Node, Spec
from ttsconform.fixtures.ops.oracle import evaluate_node
from ttsconform.fixtures.ops.precision import Contract
from ttsconform.fixtures.ops.schemas import CONVOLUTIONS, OPS
from ttsconform.fixtures.ops.sources import (
    Ids,
    LazyWeights,
    Positions,
    Seeded,
    load_values,
    materialize_tensor,
)
from ttsconform.runners.ggml import create
from ttsconform.runners.ggml.contracts import GgmlTraits, list_contracts
from ttsconform.runners.protocol import TooLarge, Unsupported
from ttsconform.tools.repro.script import SCRIPT_HEADER

BATCHED_OPS = ("linear", "rms_norm", "layer_norm", "snake", "add", "transpose", *CONVOLUTIONS)
# Lavapipe compiles each of their shaders for 10 to 40 s, and the CPU tests cover the same lowering.
SLOW_COMPILING_OPS = ("attention", "conv1d", "linear", "rms_norm")

pytestmark = requires_ggml_build


@pytest.fixture(scope="module")
def cpu_runner():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")  # ggml's threads spin while they wait for a busy core
        return create(GGML_LIBRARY_DIRECTORY, "cpu")


@pytest.fixture(scope="module")
def vulkan_runner():
    return create(GGML_LIBRARY_DIRECTORY, "vulkan")


@pytest.fixture(params=["cpu", "vulkan"])
def runner(request):
    return request.getfixturevalue(f"{request.param}_runner")


def create_sources(graph):
    sources = {name: Seeded(seed) for seed, name in enumerate(graph.leaves)}
    if "ids" in sources:
        sources["ids"] = Ids(0, graph.specs["weight"].shape[0])
    if "positions" in sources:
        key_spec = graph.specs.get("k") or graph.specs.get("cache") or Spec((900,))
        sources["positions"] = Positions(key_spec.shape[0] - graph.specs["positions"].shape[0])
    return sources


def compute_outputs(runner, graph, sources):
    """Run `graph` twice, assert that both runs agree, and return the outputs."""
    program = runner.load(graph, LazyWeights(graph, sources))
    for name, spec in graph.inputs.items():
        program.write(name, materialize_tensor(sources[name], spec))
    outputs_by_run = []
    for _ in range(2):
        program.run(lambda node_index: None)
        outputs_by_run.append({name: program.read(name) for name in graph.outputs})
    program.close()
    np.testing.assert_equal(*outputs_by_run)
    return outputs_by_run[0]


def is_within_tolerance(actual, node, inputs, contract):
    expected, sigma = evaluate_node(node, inputs, contract)
    assert actual.shape == expected.shape
    assert actual.dtype == np.float32
    error_sigmas = np.abs(actual - expected) / sigma
    return error_sigmas.max() <= 6 and np.sqrt(np.mean(error_sigmas**2)) <= 1.5


def assert_matches_oracle(runner, graph, contract=None):
    """Check each node on its actual inputs. Every node's result must be an output of `graph`."""
    sources = create_sources(graph)
    values = {name: load_values(sources[name], spec) for name, spec in graph.leaves.items()}
    values |= compute_outputs(runner, graph, sources)
    for node in graph.nodes:
        inputs = [values[name] for name in node.inputs]
        node_contract = contract or runner.contract(graph, node)[-1]
        assert is_within_tolerance(values[node.output], node, inputs, node_contract), graph


@pytest.mark.parametrize("op", OPS)
def test_op_matches_oracle_on_cpu(cpu_runner, op):
    for seed in range(16):
        graph = build_sample_graph(op, seed, batch=op in BATCHED_OPS and seed % 2 == 1)
        assert_matches_oracle(cpu_runner, graph)


@pytest.mark.parametrize("op", [op for op in OPS if op not in SLOW_COMPILING_OPS])
def test_op_matches_oracle_on_vulkan(vulkan_runner, op):
    # Many consecutive graphs, because a backend instance that they share corrupts an old lavapipe's heap.
    for seed in range(8 if op == "conv_transpose1d" else 2):
        graph = build_sample_graph(op, seed, batch=op in BATCHED_OPS and seed % 2 == 1)
        assert_matches_oracle(vulkan_runner, graph)


@pytest.mark.parametrize("dtype", ["f16", "bf16", "q8_0", "q4_k", "q6_k"])
def test_weight_type_matches_oracle(cpu_runner, dtype):
    graphs = [build_node_graph("linear", [(row_count, 512), (40, 512), (40,)]) for row_count in (1, 12)]
    graphs.append(build_node_graph("embedding", [(50, 256), (7,)]))
    if BLOCKS[dtype].value_count == 1:
        graphs += [build_sample_graph(op, seed) for op in CONVOLUTIONS for seed in range(3)]
    for graph in graphs:
        assert graph.with_weight_type(dtype).weights["weight"].dtype == dtype
        assert_matches_oracle(cpu_runner, graph.with_weight_type(dtype))


@pytest.mark.parametrize(
    ("kind", "dtype", "row_count"),
    [("cpu", "f16", 1), ("cpu", "bf16", 1), ("cpu", "q4_k", 1), ("vulkan", "f32", 9)],
)
def test_relaxed_contract_is_necessary(request, kind, dtype, row_count):
    runner = request.getfixturevalue(f"{kind}_runner")
    graph = build_node_graph("linear", [(row_count, 256), (64, 256)]).with_weight_type(dtype)
    with pytest.raises(AssertionError):
        assert_matches_oracle(runner, graph, contract=Contract())


def test_vulkan_uses_f32_up_to_eight_columns(vulkan_runner):
    graph = build_node_graph("linear", [(8, 256), (64, 256)])
    assert vulkan_runner.contract(graph, graph.nodes[0])[0] == Contract()
    assert_matches_oracle(vulkan_runner, graph)


@pytest.mark.parametrize(
    ("matrix_cores", "accumulator"), [("none", "f32"), ("KHR_coopmat", "f32"), ("NV_coopmat2", "f16")]
)
def test_vulkan_accumulates_f32_tensors_in_f16_only_with_coopmat2(matrix_cores, accumulator):
    graph = build_node_graph("linear", [(9, 256), (64, 256)])
    traits = GgmlTraits("vulkan", f"fp16: 1 | matrix cores: {matrix_cores}", frozenset())
    assert list_contracts(traits, graph, graph.nodes[0])[-1].accumulator == accumulator


def test_conv1d_without_pad_ext(cpu_runner, monkeypatch):
    monkeypatch.setattr(cpu_runner._api, "has_pad_ext", False)
    for seed in range(12):
        assert_matches_oracle(cpu_runner, build_sample_graph("conv1d", seed, batch=seed % 2 == 1))


def test_in_place_ops_preserve_inputs_of_other_nodes(cpu_runner):
    nodes = (
        Node("clamp", ("x",), "clamped", {"low": -0.5, "high": 0.5}),
        Node("kv_write", ("cache", "clamped", "positions"), "written"),
        Node("slice", ("written",), "tail", {"start": -3, "stop": 0}),
        Node("rms_norm", ("x", "gain"), "normed", {"eps": 1e-6}),
        Node("add", ("normed", "clamped"), "sum"),
        Node("silu", ("sum",), "y"),
    )
    inputs = {"x": Spec((3, 64)), "cache": Spec((9, 64)), "positions": Spec((3,), "i32")}
    graph = Graph(inputs, {"gain": Spec((32,))}, nodes, tuple(node.output for node in nodes))
    assert_matches_oracle(cpu_runner, graph)


def test_writing_positions_updates_cache_rows_and_mask(cpu_runner):
    attention = Node("attention", ("q", "keys", "v", "positions"), "y", {"head_dim": 64, "window": 4})
    inputs = dict.fromkeys(("q", "new"), Spec((1, 64))) | dict.fromkeys(("k", "v"), Spec((20, 64)))
    nodes = (Node("kv_write", ("k", "new", "positions"), "keys"), attention)
    graph = Graph(inputs | {"positions": Spec((1,), "i32")}, {}, nodes, ("keys", "y"))
    values = {name: materialize_tensor(Seeded(seed), inputs[name]) for seed, name in enumerate(inputs)}
    program = cpu_runner.load(graph, {})
    for name in inputs:
        program.write(name, values[name])
    for position in (5, 6, 19):
        positions = np.array([position], np.int32)
        program.write("positions", positions)
        program.run(lambda node_index: None)
        values["k"][position] = values["new"]
        np.testing.assert_allclose(program.read("keys"), values["k"], rtol=2**-10, atol=2**-24)
        operands = [values["q"], values["k"], values["v"], positions]
        (contract,) = cpu_runner.contract(graph, attention)
        assert is_within_tolerance(program.read("y"), attention, operands, contract)
    program.close()


def test_plain_attention_mode_omits_flash_kernel(cpu_runner, tmp_path):
    graph = build_node_graph("attention", [(3, 128), (9, 64), (9, 64), (3,)], head_dim=64, window=0)
    sources = create_sources(graph)
    tensors = {name: materialize_tensor(source, graph.specs[name]) for name, source in sources.items()}
    plain_runner = cpu_runner.in_mode("plain-attention")
    assert "flash_attn" in cpu_runner.script(graph, tensors, tmp_path)
    assert "flash_attn" not in plain_runner.script(graph, tensors, tmp_path)
    assert_matches_oracle(plain_runner, graph)


@requires_compiler
def test_script_frees_buffers_and_keeps_exit_status(cpu_runner, tmp_path):
    graph = build_sample_graph("tanh", seed=0)
    sources = create_sources(graph)
    tensors = {name: materialize_tensor(source, graph.specs[name]) for name, source in sources.items()}
    script_path = tmp_path / "repro.py"
    script_path.write_text(f"{SCRIPT_HEADER}{cpu_runner.script(graph, tensors, tmp_path)}run()\nsys.exit(7)")
    fork_directory = build_fork(tmp_path / "fork", "", LEAK_CHECK_SOURCE)
    assert subprocess.run([sys.executable, script_path, fork_directory]).returncode == 7


@pytest.mark.parametrize("kind", ["sycl", "opencl", "webgpu"])
def test_backend_without_own_rules_has_contracts_for_every_op(kind):
    traits = GgmlTraits(kind, "", frozenset())
    graphs = {op: build_sample_graph(op, seed=0) for op in OPS}
    contracts = {op: list_contracts(traits, graph, graph.nodes[0]) for op, graph in graphs.items()}
    assert contracts["linear"][:2] == (Contract(), Contract(operand="f16"))
    assert contracts["add"] == (Contract(),)


def test_unsupported_error_names_node_and_call(cpu_runner, monkeypatch):
    # This build supports all of our nodes, so the test replaces its support query.
    api = cpu_runner._api
    monkeypatch.setattr(api, "backend_supports_op", lambda backend, node: api.op_desc(node) != b"SIN")
    graph = build_node_graph("snake", [(4, 9), (4,), (4,)])
    pattern = r"y \(snake\): ggml's cpu backend does not support SIN\(f32\[4, 9\]\)"
    with pytest.raises(Unsupported, match=pattern):
        cpu_runner.load(graph, {})


def test_runner_is_usable_after_too_large_graph(runner):
    with pytest.raises(TooLarge):
        runner.load(build_node_graph("silu", [(2**24, 2**24)]), {})
    assert_matches_oracle(runner, build_sample_graph("silu", 0))


def test_description_identifies_device(cpu_runner, vulkan_runner):
    cpu = cpu_runner.describe()
    assert (cpu.engine, cpu.device, cpu.kind) == ("ggml", "", "cpu")
    vulkan = vulkan_runner.describe()
    assert vulkan.device
    assert vulkan.kind == ("cpu" if "llvmpipe" in vulkan.device else "gpu")
