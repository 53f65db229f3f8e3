"""`ttsconform repro`, on a ggml fork with injected faults and on a real latency failure of lavapipe."""

import os
import pkgutil
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers.cli_runner import SINGLE_CASE_ID, run_cli
from helpers.ggml_fork import (
    FORK_CASE_ID,
    GGML_LIBRARY_DIRECTORY,
    ZERO_TAIL_FAULT,
    build_fork,
    requires_compiler,
    requires_ggml_build,
)
from helpers.op_samples import build_node_graph, build_sample_graph

from ttsconform.fixtures.ops.oracle import evaluate_node
from ttsconform.fixtures.ops.resizing import get_axis_sizes, get_axis_step, resize_axis
from ttsconform.fixtures.ops.schemas import OPS, Axis
from ttsconform.fixtures.ops.sources import load_values
from ttsconform.golden.store import goldens_for
from ttsconform.runners.ggml import create
from ttsconform.runners.isolation.supervisor import Supervisor
from ttsconform.runners.registry import list_backends, select_backends
from ttsconform.suites.cases.case_types import Case
from ttsconform.suites.cases.catalog import generate_cases
from ttsconform.suites.cases.tiers import TIERS
from ttsconform.suites.cases.workload import Workload
from ttsconform.suites.checks.expected_values import compute_expected_op_output
from ttsconform.suites.results.schema import Result
from ttsconform.tools.repro.script import write_script
from ttsconform.tools.repro.shrinking import Failure


def run_script(repro_directory, *argv, packages=("numpy",)):
    """Run repro.py in a Python that can import only `packages`, and so cannot import ttsconform."""
    site_directory = repro_directory.parent / "isolated-site"
    site_directory.mkdir(exist_ok=True)
    for package in packages:
        for path in Path(np.__file__).parents[1].glob(f"{package}*"):
            if not (site_directory / path.name).exists():
                (site_directory / path.name).symlink_to(path)
    python = [sys.executable, "-S"]
    environment = os.environ | {"PYTHONPATH": str(site_directory), "OMP_NUM_THREADS": "1"}
    import_check = subprocess.run([*python, "-c", "import ttsconform"], env=environment, capture_output=True)
    assert import_check.returncode != 0
    return subprocess.run(
        [*python, repro_directory / "repro.py", *argv],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def run_repro(directory, *argv, **settings):
    return run_cli(directory, "repro", *argv, "--out", "out", OMP_NUM_THREADS="1", **settings)


def load_narrow_golden():
    (golden,) = goldens_for("smoke", ["qwen3-tts-narrow"])
    return golden


def write_value_script(repro_directory, backend_name, case):
    """Write the script that a `wrong` verdict for `case` would get, and return the script's arguments."""
    ggml_libraries = [GGML_LIBRARY_DIRECTORY] if backend_name.startswith("ggml") else []
    (backend,) = select_backends(backend_name, list_backends(ggml_libraries))
    result = Result(id=case.id, backend=backend_name, model="", stage="", op=None, verdict="wrong")
    repro_directory.mkdir()
    supervisor = Supervisor(backend, timeout_seconds=60)
    contracts = supervisor.load(case.workloads[0].graph, case.workloads[0].sources)
    supervisor.stop()
    is_standalone = write_script(
        repro_directory, backend, Failure(case, case.workloads[0], result), contracts
    )
    assert is_standalone
    return backend.script_arguments


@requires_ggml_build
@requires_compiler
@pytest.mark.parametrize(
    ("fault_source", "min_length", "exit_status"),
    [(ZERO_TAIL_FAULT, 41, 1), ("if (n >= 65536) abort();", 65536, -signal.SIGABRT)],
)
def test_injected_fault_shrinks_to_minimum_length(tmp_path, fault_source, min_length, exit_status):
    fork_directory = build_fork(tmp_path / "fork", fault_source)
    completed = run_repro(tmp_path, FORK_CASE_ID, "--backend", "ggml-cpu", "--ggml-lib", fork_directory)
    assert completed.exit_status == 0, completed.output
    assert f"x f32[1, {min_length}]" in (tmp_path / "out/report.md").read_text()
    assert run_script(tmp_path / "out", fork_directory).returncode == exit_status
    fixed_process = run_script(tmp_path / "out", build_fork(fork_directory, ""))
    assert fixed_process.returncode == 0
    assert fixed_process.stdout.startswith("ok:")


@requires_ggml_build
def test_lavapipe_latency_failure_reproduces_standalone(tmp_path):
    case_id = "0.6b/vocoder/conv_transpose1d/decoder.decoder.1.block.1.conv/ladder"
    argv = ["--backend", "ggml-vulkan", "--ggml-lib", GGML_LIBRARY_DIRECTORY, "--watchdog", "2"]
    completed = run_repro(tmp_path, case_id, *argv)
    assert completed.exit_status == 0, completed.output
    assert completed.output.startswith("would-hang")
    assert int(re.search(r"Smallest: x f32\[(\d+)", completed.output)[1]) < 1536
    process = run_script(tmp_path / "out", GGML_LIBRARY_DIRECTORY)
    assert process.returncode == 1
    assert "FAULT: the best run takes" in process.stdout


def test_stage_shrinks_to_op_on_runner_without_script_method(tmp_path):
    case_id = "narrow/vocoder/stage/chunk/replay/f32"
    completed = run_repro(tmp_path, case_id, "--backend", "planted", faults={"transpose": "abort"})
    assert completed.exit_status == 0, completed.output
    report = (tmp_path / "out/report.md").read_text()
    assert report.startswith("# transpose crashes on planted")
    assert "x f32[1, 1]" in report
    assert "needs numpy, ttsconform and" in report


def test_superlinear_latency_failure_keeps_its_length(tmp_path):
    case_id = "conv_transpose1d/decoder.decoder.4.block.1.conv/ladder"
    completed = run_repro(tmp_path, case_id, "--backend", "planted", faults={"conv_transpose1d": "quadratic"})
    assert completed.exit_status == 0, completed.output
    assert "Smallest: x f32[192, " in completed.output
    assert "of this work" in (tmp_path / "out/repro.py").read_text()


@pytest.mark.parametrize(
    ("backend_name", "weight_type", "packages"),
    [
        ("ort-cpu", "f16", ("numpy", "onnxruntime")),
        ("torch-cpu", "f16", ("numpy", "torch", "typing_extensions", "sympy", "mpmath")),
        pytest.param("ggml-cpu", "q8_0", ("numpy",), marks=requires_ggml_build),
    ],
)
def test_whole_stage_script_can_pass_and_fail(tmp_path, backend_name, weight_type, packages):
    cases = generate_cases(load_narrow_golden(), TIERS["smoke"])
    case = next(case for case in cases if case.id.endswith(f"talker_step/stage/step/replay/{weight_type}"))
    repro_directory = tmp_path / "out"
    argv = write_value_script(repro_directory, backend_name, case)
    process = run_script(repro_directory, *argv, packages=packages)
    assert process.returncode == 0, process.stdout
    expected = dict(np.load(repro_directory / "expected.npz"))
    expected["value0"].flat[-1] += 12 * expected["sigma0"].flat[-1]
    np.savez(repro_directory / "expected.npz", **expected)
    assert "FAULT" in run_script(repro_directory, *argv, packages=packages).stdout


@requires_ggml_build
def test_q4_k_script_has_same_bound_as_suite(tmp_path):
    graph = build_node_graph("linear", [(3, 512), (64, 512)]).with_weight_type("q4_k")
    (node,) = graph.nodes
    workload = Workload(graph)
    case = Case(
        manifest=load_narrow_golden().manifest,
        stage="prefill",
        op=node.op,
        node_name=node.output,
        kind="shrunk",
        weight_type="q4_k",
        build_workloads=lambda: [workload],
    )
    argv = write_value_script(tmp_path / "out", "ggml-cpu", case)
    with np.load(tmp_path / "out/expected.npz") as arrays:
        script_sigma = arrays["sigma0"]

    (contract,) = create(GGML_LIBRARY_DIRECTORY, "cpu").contract(graph, node)
    _, suite_expected = compute_expected_op_output(workload, contract)
    np.testing.assert_allclose(script_sigma, suite_expected.sigma)
    # The runner's contract alone omits the error of Q4_K's block offsets, which gives too tight a bound.
    inputs = [load_values(workload.sources[name], graph.specs[name]) for name in node.inputs]
    assert np.median(script_sigma / evaluate_node(node, inputs, contract).sigma) > 2
    process = run_script(tmp_path / "out", *argv)
    assert process.returncode == 0, process.stdout


@pytest.mark.parametrize(
    "name",
    [
        "ttsconform.fixtures.ops.encoding:PLAIN_TYPES",
        "ttsconform.fixtures.ops.graph:Graph",
        "ttsconform.runners.vulkan:create",
    ],
)
def test_name_used_by_stored_scripts_resolves(name):
    assert pkgutil.resolve_name(name)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("seed", range(8))
def test_resizing_one_axis_keeps_other_axes(op, seed):
    graph = build_sample_graph(op, seed)
    sizes = get_axis_sizes(graph)
    for axis, size in sizes.items():
        assert resize_axis(graph, axis, size) in (graph, None)
        if larger_graph := resize_axis(graph, axis, size + 1):
            assert get_axis_sizes(larger_graph) == sizes | {axis: size + 1}


def test_resizing_keeps_quantized_blocks_whole():
    graph = build_node_graph("linear", [(3, 64), (5, 64)]).with_weight_type("q8_0")
    assert resize_axis(graph, Axis.INPUT_CHANNELS, get_axis_step(graph, Axis.INPUT_CHANNELS))
    assert not resize_axis(graph, Axis.INPUT_CHANNELS, 33)


@pytest.mark.parametrize(
    ("case_id", "backend_name", "message"),
    [
        ("no-such-case", "ort-cpu", "no case of the smoke tier"),
        ("conv1d", "ort-cpu", "name one, such as"),
        (SINGLE_CASE_ID.upper(), "ort-cpu", "does not fail on ort-cpu"),
        (SINGLE_CASE_ID, "cpu", "must name one backend"),
    ],
)
def test_invalid_input_is_reported(tmp_path, case_id, backend_name, message):
    completed = run_repro(tmp_path, case_id, "--backend", backend_name)
    assert completed.exit_status == 2
    assert message in completed.output
    assert not (tmp_path / "out").exists()


def test_existing_output_directory_is_not_overwritten(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/report.md").write_text("user content")
    completed = run_repro(tmp_path, SINGLE_CASE_ID, "--backend", "ort-cpu")
    assert completed.exit_status == 2
    assert "already exists" in completed.output
