"""A user's files and earlier results survive each command, and no output leaks or obeys their text."""

import json
import os
import resource
import shlex
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
from helpers.cli_runner import COMMAND, SINGLE_CASE_ID, build_environment, run_cli

from ttsconform.fixtures.errors import InputError
from ttsconform.golden.store import SMOKE_DIRECTORY, open_golden
from ttsconform.runners.backends import Backend
from ttsconform.suites.api import RunConfig, RunOptions
from ttsconform.suites.plugin.result_reporter import ResultReporter
from ttsconform.suites.results.reader import read_run
from ttsconform.suites.results.schema import BackendInfo, Result, Run
from ttsconform.suites.results.writer import ResultsWriter
from ttsconform.tools import cli

FORMATS = Path(__file__).parents[1] / "formats"
RUN_ONE = ("run", "--no-timing", "--backend", "planted", "-k", SINGLE_CASE_ID)


def build_result(index=0, **fields):
    defaults = {
        "id": f"m/s/op/{index}",
        "backend": "b",
        "model": "m",
        "stage": "s",
        "op": "op",
        "verdict": "pass",
    }
    return Result(**defaults | fields)


def save_run(directory, results, **fields):
    writer = ResultsWriter(directory, Run(results=[], finished=True, **fields))
    for result in results:
        writer.add_result(result)
    writer.close()
    return directory


def call_cli(*argv):
    return cli.main(list(map(str, argv)))


def test_earlier_results_survive_a_replay_a_typo_and_another_run(tmp_path):
    completed = run_cli(tmp_path, *RUN_ONE, faults={"gelu": "wrong"})
    results_path = tmp_path / "ttsconform-results/results.json"
    original = results_path.read_bytes()
    replay_argv = shlex.split(completed.get_results()[0]["replay"])[1:]
    assert run_cli(tmp_path, *replay_argv, faults={"gelu": "wrong"}).exit_status == 1
    assert run_cli(tmp_path, "run", "-k", "no-such-case").exit_status == 1
    assert run_cli(tmp_path, *RUN_ONE, "--baseline", "ttsconform-results", faults={}).exit_status == 2
    assert results_path.read_bytes() == original
    assert run_cli(tmp_path, "compare", "no-such-dump", "--model", "qwen3-tts-narrow").exit_status == 2
    assert original in [path.read_bytes() for path in results_path.parent.rglob("*.json")]


@pytest.mark.parametrize("file_name", ["index.html", "results.json", "summary.md", "junit.xml"])
def test_a_users_file_is_never_replaced(tmp_path, capsys, file_name):
    (tmp_path / file_name).write_text("mine")
    assert call_cli("report", FORMATS / "results-1.json", "--out", tmp_path) == 2
    assert "was not written by ttsconform" in capsys.readouterr().err
    with pytest.raises(InputError, match="was not written by ttsconform"):
        save_run(tmp_path, [])
    assert (tmp_path / file_name).read_text() == "mine"


def test_a_second_run_cannot_share_the_output_directory(tmp_path):
    writer = ResultsWriter(tmp_path / "ttsconform-results", Run(results=[]))
    writer.add_result(build_result())
    completed = run_cli(tmp_path, *RUN_ONE, faults={})
    writer.close()
    assert completed.exit_status == 2
    assert "another run is writing" in completed.output
    assert len(completed.get_results()) == 1


def test_the_results_stay_valid_when_the_disk_fills(tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))

    code = (
        "from ttsconform.suites.results.writer import *\n"
        "writer = ResultsWriter(Path('.'), Run(results=[]))\n"
        "while True: writer.add_result(Result(id='', backend='', model='', stage='', op='', verdict='pass'))"
    )
    process = subprocess.run(
        [COMMAND[0], "-B", "-c", code], cwd=tmp_path, preexec_fn=limit_file_size, capture_output=True
    )
    assert b"cannot write results.json" in process.stderr
    assert read_run(tmp_path).results


def test_a_report_inside_its_input_directory_can_be_repeated(tmp_path):
    for name in ("amd", "nvidia"):
        save_run(tmp_path / name, [build_result()])
    assert [call_cli("report", tmp_path, "--out", tmp_path / "dashboard") for _ in range(2)] == [0, 0]
    assert len(read_run(tmp_path / "dashboard").results) == 2


def test_merged_results_give_usable_expectations_and_no_ambiguous_baseline(tmp_path):
    for name in ("amd", "nvidia"):
        save_run(tmp_path / "jobs" / name, [build_result(verdict="wrong")], backends=[BackendInfo(name="b")])
    call_cli("report", tmp_path / "jobs", "--out", tmp_path / "merged")
    call_cli("expect", tmp_path / "merged", "--file", tmp_path / "known.toml")
    assert (tmp_path / "known.toml").read_text().count('backend = "b"\n') == 1
    with pytest.raises(InputError, match="pass this job's own results"):
        RunConfig(RunOptions(baseline_path=tmp_path / "merged"))


def test_expect_removes_only_what_the_run_disproved(tmp_path):
    entry = '[[expect]]\nbackend = "b"\ncase = "{}"\nverdict = "wrong"\nreason = "r"'
    target = tmp_path / "target.toml"
    target.write_text(f"{entry.format('m/s/op/0')}\n\n# about the pattern\n{entry.format('m/s/*')}")
    link = tmp_path / "known.toml"
    link.symlink_to(target)
    (tmp_path / "known.toml.new").write_text("mine")
    results = [build_result(), build_result(id="other", verdict="crash")]
    assert call_cli("expect", save_run(tmp_path / "out", results), "--file", link) == 0
    added = '[[expect]]\nbackend = "b"\ncase = "other"\nverdict = "crash"\nreason = "crash"\n'
    assert target.read_text() == f"# about the pattern\n{entry.format('m/s/*')}\n\n{added}"
    assert link.is_symlink()
    assert (tmp_path / "known.toml.new").read_text() == "mine"


def test_no_file_holds_the_home_directory_and_the_replay_still_works(tmp_path):
    home = tmp_path / "hermione"
    shutil.copytree(SMOKE_DIRECTORY / "qwen3-tts-narrow", home / "my voices")
    variables = {"HOME": str(home), "USER": "hermione", "faults": {}}
    completed = run_cli(tmp_path, *RUN_ONE, "--golden", home / "my voices", **variables)
    for path in (tmp_path / "ttsconform-results").iterdir():
        assert b"hermione" not in path.read_bytes()
    replay = completed.get_results()[0]["replay"]
    assert run_cli(tmp_path, *shlex.split(replay)[1:], **variables).exit_status == 0


def test_a_user_name_that_is_also_a_vendor_stays_in_the_device_name(tmp_path, monkeypatch):
    monkeypatch.setenv("USER", "amd")
    save_run(tmp_path, [build_result()], backends=[BackendInfo(name="b", device="AMD EPYC")])
    call_cli("report", tmp_path, "--out", tmp_path)
    assert "Device: AMD EPYC" in (tmp_path / "summary.md").read_text("utf-8")


def test_no_reason_or_engine_message_starts_a_line_of_the_log(tmp_path):
    (tmp_path / "known.toml").write_text(
        '[[expect]]\ncase = "*"\nverdict = "slow"\nreason = "a\\n::error::b"\n'
    )
    completed = run_cli(
        tmp_path, *RUN_ONE, "-v", "--expectations", "known.toml", faults={"gelu": "log-command"}
    )
    assert completed.output.count("::error::") >= 3
    assert not any(line.lstrip().startswith("::") for line in completed.output.splitlines())


def test_non_ascii_paths_work_in_any_locale(tmp_path):
    shutil.copytree(SMOKE_DIRECTORY / "qwen3-tts-narrow", tmp_path / "vöice")
    variables = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "PYTHONIOENCODING": "cp1252"}
    process = subprocess.run(
        [*COMMAND, *RUN_ONE, "--golden", "vöice", "--out", "日本"],
        cwd=tmp_path,
        env=build_environment(tmp_path, {}, **variables),
        capture_output=True,
    )
    assert process.returncode == 0, process.stdout
    assert "vöice" in json.loads((tmp_path / "日本/results.json").read_bytes())["results"][0]["replay"]


def test_ctrl_c_exits_with_130_and_an_unfinished_run(tmp_path):
    environment = build_environment(tmp_path, {"gelu": "endless"})
    with subprocess.Popen(
        [*COMMAND, *RUN_ONE], cwd=tmp_path, env=environment, stdout=subprocess.DEVNULL
    ) as process:
        while not (tmp_path / "looping").exists() and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
    assert process.returncode == 130
    assert not read_run(tmp_path / "ttsconform-results").finished


def test_a_label_with_a_slash_stays_whole_in_a_killed_run(tmp_path):
    run_config = RunConfig(RunOptions(output_directory=tmp_path))
    run_config.backends = [Backend("ggml-cpu@feature/x", "")]
    reporter = ResultReporter(run_config)
    reporter.pytest_runtest_logstart("test_conformance.py::test_op[ggml-cpu@feature/x/m/s/op]")
    reporter.pytest_unconfigure()
    assert read_run(tmp_path).running == [("ggml-cpu@feature/x", "m/s/op")]


def test_a_padded_tensor_file_is_refused_before_it_is_read(tmp_path, monkeypatch):
    directory = shutil.copytree(SMOKE_DIRECTORY / "qwen3-tts-narrow", tmp_path / "golden")
    os.truncate(min(directory.glob("*.safetensors")), 20 * 2**30)  # sparse
    monkeypatch.delattr("ttsconform.golden.store.compute_sha256")
    with pytest.raises(InputError, match="is damaged"):
        open_golden(directory)
