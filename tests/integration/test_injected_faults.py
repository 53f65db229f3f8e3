"""Each fault that is injected into a real worker gets its own verdict, attributed to the correct op."""

import json
import shlex
import signal
import subprocess
import sys
import time
from typing import NamedTuple

import pytest
from helpers.cli_runner import (
    COMMAND,
    SINGLE_CASE_ID,
    CommandResult,
    build_environment,
    list_surviving_processes,
    run_cli,
)


class Injection(NamedTuple):
    fault: str
    expected_verdict: str


INJECTIONS_BY_OP = {
    "gelu": Injection("wrong", "wrong"),
    "mul": Injection("wrong-later", "wrong"),
    "transpose": Injection("wrong-shape", "wrong"),
    "layer_norm": Injection("slow", "slow"),
    "rope": Injection("endless", "hang"),
    "swiglu": Injection("segfault", "crash"),
    "attention": Injection("abort", "crash"),
    "embedding": Injection("unsupported", "unsupported"),
    "rms_norm": Injection("too-large", "too-large"),
}
LAST_UPSAMPLER_SWEEP = "0.6b/vocoder/conv_transpose1d/decoder.decoder.4.block.1.conv/ladder"


def run_with_faults(directory, faults, selection, *argv):
    selection = f"({selection}) and not scenario"
    return run_cli(directory, "run", "--backend", "planted", "-k", selection, *argv, faults=faults)


@pytest.fixture(scope="module")
def faulty_run(tmp_path_factory):
    faults = {op: injection.fault for op, injection in INJECTIONS_BY_OP.items()}
    faults["snake"] = "wrong-past-65535"
    selection = "narrow/vocoder or 0.6b and snake and length"
    return run_with_faults(tmp_path_factory.mktemp("faulty"), faults, selection, "--deadline", "3")


@pytest.mark.parametrize("op", INJECTIONS_BY_OP)
def test_fault_gets_expected_verdict(faulty_run, op):
    assert faulty_run.get_verdicts(op=op) == {INJECTIONS_BY_OP[op].expected_verdict}


def test_error_past_65535_samples_is_detected_and_located(faulty_run):
    (result,) = faulty_run.get_results(op="snake", kind="length-262147")
    assert result["verdict"] == "wrong"
    assert "from sample 65,535 on" in result["diagnosis"]
    assert faulty_run.get_verdicts(op="snake", kind="replay") == {"pass"}


def test_ops_without_faults_run_and_pass(faulty_run):
    for op in ("linear", "conv1d", "conv_transpose1d", "add", "clamp"):
        assert faulty_run.get_verdicts(op=op) == {"pass"}
    assert faulty_run.exit_status == 1
    assert faulty_run.run["finished"] is True


def test_stage_is_not_run_after_its_op_hangs(faulty_run):
    (stage_result,) = faulty_run.get_results(op=None)
    assert stage_result["verdict"] == "not-run"
    assert "not run: rope caused" in stage_result["message"]


def test_crash_result_has_signal_and_last_output(faulty_run):
    abort_result = faulty_run.get_results(op="attention")[0]
    segfault_result = faulty_run.get_results(op="swiglu")[0]
    assert "ne0 < 65536" in abort_result["output"]
    if sys.platform != "win32":
        assert "SIGABRT" in abort_result["message"]
        assert "SIGSEGV" in segfault_result["message"]
    assert len(faulty_run.get_results(op="rope")[0]["output"]) <= 4096


def test_no_process_survives_the_run(faulty_run):
    assert not list_surviving_processes(faulty_run.directory)


def test_failure_output_has_node_shapes_and_working_replay_command(faulty_run, tmp_path):
    result = faulty_run.get_results(op="gelu")[0]
    for text in (f"gelu at {result['place']}", result["shapes"], "times the bound", result["replay"]):
        assert text in faulty_run.output
    replay = run_cli(tmp_path, *shlex.split(result["replay"])[1:], faults={"gelu": "wrong"})
    assert replay.exit_status == 1
    (replayed_result,) = json.loads((tmp_path / "ttsconform-replay/results.json").read_bytes())["results"]
    assert replayed_result["id"] == result["id"]
    assert replayed_result["verdict"] == "wrong"


@pytest.mark.parametrize(("fault", "expected_verdict"), [("endless", "hang"), ("segfault", "crash")])
def test_worker_failure_in_stage_names_its_node(tmp_path, fault, expected_verdict):
    command = run_with_faults(tmp_path, {"swiglu": fault}, "narrow/talker_step/stage", "--deadline", "3")
    (result,) = command.get_results()
    assert result["verdict"] == expected_verdict
    assert result["blamed_op"] == "swiglu"
    assert "talker.model.layers.0.mlp" in result["message"]


def test_wrong_stage_names_first_failing_node(tmp_path):
    (result,) = run_with_faults(tmp_path, {"clamp": "wrong"}, "narrow/vocoder/stage").get_results()
    assert result["verdict"] == "wrong"
    assert result["blamed_op"] == "clamp"


def test_quadratic_op_is_slow_on_cpu(tmp_path):
    (result,) = run_with_faults(
        tmp_path, {"conv_transpose1d": "quadratic"}, LAST_UPSAMPLER_SWEEP
    ).get_results()
    assert result["verdict"] == "slow"
    assert "grows with the length" in result["message"]


def test_quadratic_op_is_stopped_before_watchdog_timeout(tmp_path):
    selection = f"{LAST_UPSAMPLER_SWEEP} or transpose1d and length and 0.6b"
    command = run_with_faults(tmp_path, {"conv_transpose1d": "quadratic"}, selection, "--watchdog", "2")
    assert [result["verdict"] for result in command.get_results()] == ["would-hang", "would-hang"]
    last_point = command.get_results(kind="ladder")[0]["rungs"][-1]
    assert last_point["length"] == 59
    assert last_point["state"] == "predicted"
    sleep_seconds = [float(line) for line in (tmp_path / "sleeps").read_text().split()]
    assert max(sleep_seconds) < 2


def test_worker_over_memory_limit_is_killed_and_run_continues(tmp_path):
    selection = f"{SINGLE_CASE_ID} or narrow/vocoder/clamp"
    command = run_with_faults(tmp_path, {"gelu": "greedy"}, selection, "--deadline", "100")
    (result,) = command.get_results(op="gelu")
    assert result["verdict"] == ("too-large" if "ran out" in result["message"] else "crash")
    assert "the worker allocated" in result["message"]
    assert command.get_verdicts(op="clamp") == {"pass"}


def test_startup_crash_fails_run_and_is_printed_once(tmp_path):
    command = run_with_faults(tmp_path, {"start": "abort"}, "narrow/vocoder")
    assert command.exit_status == 1
    assert command.get_verdicts() == {"crash"}
    assert command.output.count("why:") == 1


def test_slow_first_call_is_reported(tmp_path):
    (result,) = run_with_faults(tmp_path, {"gelu": "cold"}, SINGLE_CASE_ID).get_results()
    assert result["verdict"] == ("noisy" if "too busy" in result["message"] else "slow")
    assert "first call" in result["message"]


def test_op_much_slower_than_sibling_backend_is_reported(tmp_path):
    selection = "0.6b/vocoder/conv1d/decoder.decoder.1.block.2.conv1.conv/ladder"
    command = run_with_faults(tmp_path, {"conv1d": "late"}, selection, "--backend", "twin")
    (result,) = command.get_results(backend="planted")
    assert result["verdict"] == ("noisy" if "too busy" in result["message"] else "slow")
    assert "of twin" in result["message"]
    assert command.get_verdicts(backend="twin") <= {"pass", "noisy"}


def test_slow_matmul_does_not_raise_its_own_ceiling(tmp_path):
    command = run_with_faults(tmp_path, {"linear": "slow"}, "linear and /one-row/f32")
    assert command.get_verdicts() == {"slow"}


def test_no_case_passes_on_unrecovered_device(tmp_path):
    command = run_with_faults(tmp_path, {"gelu": "lost"}, "narrow/vocoder and (gelu or snake)")
    assert command.get_verdicts() == {"device-lost"}
    assert "did not recover" in command.get_results()[-1]["message"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("signal_name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_signal_during_hang_keeps_results_and_leaves_no_process(tmp_path, signal_name):
    selection = "narrow/vocoder and (embedding or gelu) and replay"
    process = subprocess.Popen(
        [*COMMAND, "run", "--backend", "planted", "-k", selection, "--deadline", "100"],
        cwd=tmp_path,
        env=build_environment(tmp_path, {"gelu": "endless"}, TMPDIR=str(tmp_path)),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores SIGINT
    )
    while process.poll() is None and not (tmp_path / "looping").exists():
        time.sleep(0.05)
    process.send_signal(getattr(signal, signal_name))
    output, _ = process.communicate(timeout=60)
    command = CommandResult(process.returncode, output, tmp_path)
    assert command.exit_status != 0
    assert "Traceback" not in output
    assert not list_surviving_processes(tmp_path)
    assert not list(tmp_path.glob("ttsconform-*/node"))
    assert command.get_verdicts(op="embedding") == {"pass"}
    assert not command.run["finished"]
    _, running_case_id = command.run["running"][0]
    assert "/gelu/" in running_case_id
