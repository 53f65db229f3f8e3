"""`ttsconform check -- COMMAND` and `record -- COMMAND`, on a program of ours and on llama.cpp."""

import shlex
import subprocess
import sys

import msgspec
import pytest
from helpers.cli_runner import run_cli, run_cli_in_process
from helpers.ggml_fork import (
    GGML_LIBRARY_DIRECTORY,
    build_fork,
    requires_compiler,
    requires_ggml_build,
)
from helpers.ggml_programs import GGML_PREFIX, build_conditional_fork, build_engine, write_llama_model

from ttsconform.fixtures.errors import InputError
from ttsconform.fixtures.native.ggml.elementwise import ELEMENTWISE_OPS
from ttsconform.fixtures.native.ggml.movement import EXACT_FUNCTIONS
from ttsconform.fixtures.native.ggml.reductions import REDUCTIONS
from ttsconform.golden.foreign.ggml.hook import format_static_link_flags
from ttsconform.golden.foreign.ggml.recorder import record_program
from ttsconform.golden.foreign.ggml.trace_file import DATA_FILE_NAME, read_graphs, write_graphs
from ttsconform.golden.store import open_golden
from ttsconform.suites.api import RunConfig, RunOptions
from ttsconform.suites.results.op_profile import describe_profile

pytestmark = [requires_ggml_build, requires_compiler]

IS_WHOLE_GRAPH = "({ int ggml_graph_n_nodes(void *); ggml_graph_n_nodes(graph) > 8; })"


@pytest.fixture(autouse=True)
def use_one_thread(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    return str(build_engine(tmp_path_factory.mktemp("engine") / "engine"))


@pytest.fixture(scope="module")
def golden_directory(engine, tmp_path_factory):
    directory = tmp_path_factory.mktemp("recording") / "golden"
    record_program([engine, "2"], directory)
    return directory


def replay_golden(directory, library, backend_name="ggml-cpu", select=lambda case: True, **settings):
    options = RunOptions(
        backend_names=(backend_name,),
        golden_directories=(str(directory),),
        ggml_libraries=(str(library),),
        skips_timing=True,
        **settings,
    )
    config = RunConfig(options)
    with config.start_run() as run:
        return [run.run_case(backend_name, case) for case in config.cases if select(case)]


def list_failures(results):
    return [(result.op, result.verdict) for result in results if result.verdict != "pass"]


def test_check_covers_every_node_on_the_programs_own_build(engine, tmp_path):
    command = run_cli(tmp_path, "check", "--backend", "ggml-cpu", "--", engine, "3", "all-ops")
    assert command.get_verdicts() <= {"pass", "slow", "noisy"}, command.output
    node_results = [result for result in command.get_results() if result["op"]]
    (node_count,) = open_golden(tmp_path / "engine-golden").manifest.native.node_counts.values()
    assert sum(result["calls"] for result in node_results) == node_count
    oracle_ops = {*ELEMENTWISE_OPS, *EXACT_FUNCTIONS, *REDUCTIONS}
    # This release of ggml lacks COL2IM_1D, and deprecates ADD1.
    assert oracle_ops - {result["op"] for result in node_results} == {"COL2IM_1D", "ADD1"}
    assert [result["op"] for result in command.get_results(kind="cpu-reference")] == ["L2_NORM", "CPY"]
    assert len(command.get_results(op=None)) == 1
    assert "time by op" in command.output


def test_llama_cpp_passes(tmp_path):
    model_path = write_llama_model(tmp_path / "model.gguf")
    program = [str(GGML_PREFIX / "bin" / "llama-bench"), "-m", str(model_path)]
    program += ["-p", "4", "-n", "2", "-r", "1", "-t", "1"]
    summary = record_program(program, tmp_path / "golden")
    results = replay_golden(tmp_path / "golden", summary.library_directory)
    assert list_failures(results) == []
    assert {("MUL_MAT", "q4_0"), ("ROPE", "f32"), (None, "q4_0")} <= {
        (result.op, result.weight_type) for result in results
    }


def test_a_fault_in_any_node_is_wrong(golden_directory, tmp_path):
    # Flips bits of the first element. A tensor's first field is its type: 26 is i32, and 1 is f16.
    fault = "*(int *)y ^= *(int *)last == 26 ? 1 : *(int *)last == 1 ? 0x2000 : 0x20200000;"
    fork = build_conditional_fork(tmp_path / "fork", "1", fault)
    results = replay_golden(golden_directory, fork, select=lambda case: case.op)
    assert [result.id for result in results if result.verdict != "wrong"] == []


def test_a_fault_is_wrong_at_its_own_op_and_reproduces(golden_directory, tmp_path):
    fork = build_fork(tmp_path / "fork", "y[n - 1] *= 1.0001f;")
    results = replay_golden(golden_directory, fork, select=lambda case: case.op)
    assert list_failures(results) == [("LEAKY_RELU", "wrong")]
    options = ["--backend", "ggml-cpu", "--ggml-lib", fork, "--golden", golden_directory]
    command = run_cli_in_process(tmp_path, "repro", "LEAKY_RELU", *options)
    assert command.exit_status == 0, command.output
    assert "real weights and activations of engine" in command.output
    script_path = tmp_path / "ttsconform-results" / "repro.py"
    assert subprocess.run([sys.executable, script_path, GGML_LIBRARY_DIRECTORY]).returncode == 0


def test_bisect_finds_the_switch_behind_a_fault_of_the_whole_graph(golden_directory, tmp_path):
    condition = f'{IS_WHOLE_GRAPH} && !getenv("GGML_CPU_DISABLE_FUSION")'
    fork = build_conditional_fork(tmp_path / "fork", condition, "y[n - 1] = -y[n - 1] - 1;")
    assert list_failures(replay_golden(golden_directory, fork)) == [(None, "wrong")]
    options = ["--backend", "ggml-cpu", "--ggml-lib", fork, "--golden", golden_directory]
    command = run_cli(tmp_path, "bisect", "whole", *options, "--switch", "GGML_CPU_DISABLE_FUSION=1")
    assert command.exit_status == 0, command.output


def test_a_whole_graph_may_round_differently(golden_directory, tmp_path):
    fork = build_conditional_fork(tmp_path / "fork", IS_WHOLE_GRAPH, "while (n--) y[n] *= 1.000001f;")
    (result,) = replay_golden(golden_directory, fork, select=lambda case: not case.op)
    assert result.verdict == "pass"
    assert result.accuracy.worst > 0


def test_a_size_that_would_hang_is_not_submitted(golden_directory, tmp_path):
    # Byte 152 of a tensor points to its first source, and type 12 is Q4_K. The node has 1,536 values.
    condition = '!strcmp(ggml_op_desc(last), "MUL_MAT") && **(int **)((char *)last + 152) == 12'
    fault = "int usleep(unsigned); if (n == 1536) abort(); usleep(400 * n);"
    fork = build_conditional_fork(tmp_path / "fork", condition, fault)
    (result,) = replay_golden(
        golden_directory, fork, select=lambda case: "MUL_MAT/matrix" in case.id, watchdog_seconds=0.1
    )
    assert result.verdict in ("would-hang", "noisy")
    assert "so it was not run" in result.message


def test_vulkan_replays_the_nodes(golden_directory):
    ops = ("GET_ROWS", "CPY", "CONV_TRANSPOSE_1D", "ARGSORT", "ADD")
    results = replay_golden(
        golden_directory, GGML_LIBRARY_DIRECTORY, "ggml-vulkan", lambda case: case.op in ops
    )
    assert {result.op for result in results} == set(ops)
    assert list_failures(results) == []


def test_a_node_that_the_device_declines_is_a_fallback(engine, tmp_path):
    record_program([engine, "2", "all-ops"], tmp_path / "golden")
    results = replay_golden(
        tmp_path / "golden", GGML_LIBRARY_DIRECTORY, "ggml-vulkan", lambda case: case.op == "PAD_REFLECT_1D"
    )
    assert list_failures(results) == [("PAD_REFLECT_1D", "fallback")]
    assert "up to 1,044 bytes" in results[0].message
    assert describe_profile(results) == ["nodes that would run on the CPU: 2 PAD_REFLECT_1D"]


@pytest.mark.parametrize("mode", ["direct", "scheduler"])
def test_a_recording_changes_no_output_and_does_not_grow(engine, golden_directory, tmp_path, capfd, mode):
    expected_output = subprocess.check_output([engine, "20", mode], text=True)
    record_program([engine, "20", mode], tmp_path / "golden")
    assert capfd.readouterr().out == expected_output
    short_run_bytes = (golden_directory / DATA_FILE_NAME).stat().st_size
    assert (tmp_path / "golden" / DATA_FILE_NAME).stat().st_size < 1.1 * short_run_bytes


def test_a_linked_hook_records_the_same_nodes(golden_directory, tmp_path):
    program = build_engine(tmp_path / "linked", *shlex.split(format_static_link_flags()))
    command = run_cli_in_process(tmp_path, "record", "--out", tmp_path / "golden", "--", program, "2")
    assert "--ggml-lib BUILD_DIRECTORY" in command.output
    assert open_golden(tmp_path / "golden").manifest.native == open_golden(golden_directory).manifest.native


def test_a_callback_op_is_never_called(engine, tmp_path):
    record_program([engine, "1", "callback"], tmp_path / "golden")
    selected_ops = ("MAP_CUSTOM1", None)
    results = replay_golden(
        tmp_path / "golden", GGML_LIBRARY_DIRECTORY, select=lambda case: case.op in selected_ops
    )
    assert list_failures(results) == [("MAP_CUSTOM1", "unsupported"), (None, "unsupported")]


@pytest.mark.parametrize(
    ("argv", "expected_message"),
    [
        (["ENGINE", "0"], "computed no ggml graph"),
        (["ENGINE", "1", "abort"], "crashed or failed while it computed a graph"),
        (["false"], "failed with exit status 1"),
        (["./missing"], "cannot start ./missing"),
    ],
)
def test_a_program_that_gives_no_recording_is_an_error(engine, tmp_path, argv, expected_message):
    argv = [engine if argument == "ENGINE" else argument for argument in argv]
    command = run_cli_in_process(tmp_path, "record", "--out", tmp_path / "golden", "--", *argv)
    assert command.exit_status == 2
    assert expected_message in command.output
    assert list(tmp_path.iterdir()) == []


def test_another_tensor_layout_is_refused(engine, tmp_path, monkeypatch):
    (tmp_path / "layout.c").write_text("char *ggml_get_name(char *tensor) { return tensor + 264; }")
    subprocess.run(["cc", "-shared", "-fPIC", "layout.c", "-o", "layout.so"], cwd=tmp_path, check=True)
    monkeypatch.setenv("LD_PRELOAD", str(tmp_path / "layout.so"))
    with pytest.raises(InputError, match="another layout"):
        record_program([engine, "1"], tmp_path / "golden")


@pytest.mark.parametrize("change", [{"view_offset": 2**40}, {"sources": (99,)}, {"type": "q9"}])
def test_a_malformed_graph_is_refused(golden_directory, tmp_path, change):
    recording = read_graphs(golden_directory)[1]
    *inputs, node = recording.graph.tensors
    tensors = (*inputs, msgspec.structs.replace(node, **change))
    recording.graph = msgspec.structs.replace(recording.graph, tensors=tensors)
    write_graphs(tmp_path, [recording])
    (tmp_path / DATA_FILE_NAME).symlink_to(golden_directory / DATA_FILE_NAME)
    with pytest.raises(InputError, match="unusable"):
        read_graphs(tmp_path)
