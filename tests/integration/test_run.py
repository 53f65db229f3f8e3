"""`ttsconform run` and `pytest -m backend`: what makes a run green or red, and bad input."""

import shutil
import sys
from pathlib import Path

import pytest
from helpers.cli_runner import SINGLE_CASE_ID, run_cli

from ttsconform.fixtures.ops.schemas import OPS
from ttsconform.golden.store import SMOKE_DIRECTORY, goldens_for
from ttsconform.suites.api import collect_cases
from ttsconform.suites.cases.tiers import TIERS
from ttsconform.suites.results.reader import read_run
from ttsconform.suites.results.run_status import list_run_failures

ROOT = Path(__file__).parents[2]
TWO_OPS = "narrow/vocoder and (gelu or clamp) and replay"
SINGLE_CASE_ARGV = ("run", "--backend", "planted", "-k", SINGLE_CASE_ID)


def format_expectation(verdict, case="*/gelu/*"):
    fields = {"backend": "planted", "case": case, "verdict": verdict, "reason": "upstream knows"}
    return "[[expect]]\n" + "".join(f'{key} = "{value}"\n' for key, value in fields.items())


def test_the_smoke_tier_has_every_op_and_stage_under_ids_that_select_one_case():
    cases = collect_cases(goldens_for("smoke", []), TIERS["smoke"])
    assert {case.op for case in cases} == {*OPS, None}
    assert {case.stage for case in cases if not case.op} == {
        "prefill",
        "talker_step",
        "code_predictor",
        "vocoder",
    }
    ids = "\n".join(case.id for case in cases)
    assert all(ids.count(case.id) == 1 for case in cases)


def test_pytest_selects_by_marker_and_shows_absent_vendors_as_not_run(tmp_path):
    argv = [
        ROOT / "suites",
        "-m",
        "backend and (cpu or rocm)",
        "-k",
        SINGLE_CASE_ID,
        "-p",
        "no:cacheprovider",
    ]
    completed = run_cli(tmp_path, *argv, command=[sys.executable, "-m", "pytest"])
    assert completed.exit_status == 0, completed.output
    assert {result["backend"]: result["verdict"] for result in completed.get_results()} == {
        "torch-cpu": "pass",
        "ort-cpu": "pass",
        "torch-rocm": "not-run",
        "ort-migraphx": "not-run",
    }
    assert "not a ROCm build" in completed.output
    assert "torch-cpu" in (tmp_path / "ttsconform-results/index.html").read_text("utf-8")


@pytest.mark.parametrize("name", ["rocm", "ort-migraphx", "ggml-hip"])
def test_a_required_backend_that_is_absent_is_red(tmp_path, name):
    completed = run_cli(tmp_path, "run", "--backend", "ort-cpu", "--require", name, "-k", SINGLE_CASE_ID)
    assert (completed.exit_status, completed.get_verdicts(backend="ort-cpu")) == (1, {"pass"})
    assert f"{name} is required and ran nothing" in completed.output
    assert list_run_failures(read_run(tmp_path / "ttsconform-results"))


def test_an_empty_run_is_red(tmp_path):
    completed = run_cli(tmp_path, "run", "-k", "no-such-case")
    assert (completed.exit_status, completed.get_results()) == (1, [])
    assert "nothing was tested" in completed.output


def test_a_missing_driver_gets_one_message(tmp_path):
    missing_driver_path = str(tmp_path / "no-driver.json")
    completed = run_cli(
        tmp_path,
        "run",
        "--backend",
        "vulkan",
        VK_DRIVER_FILES=missing_driver_path,
        VK_ICD_FILENAMES=missing_driver_path,
    )
    assert (completed.exit_status, completed.get_verdicts()) == (1, {"not-run"})
    assert completed.output.count(completed.get_results()[0]["message"]) == 1
    assert "sss" not in completed.output
    assert "Traceback" not in completed.output


def test_unsupported_is_a_skip_unless_the_backend_is_required(tmp_path):
    argv = ["run", "--backend", "planted", "-k", TWO_OPS]
    faults = {"gelu": "unsupported"}
    assert run_cli(tmp_path, *argv, faults=faults).exit_status == 0
    argv += ["--require", "planted"]
    assert run_cli(tmp_path, *argv, faults=faults).exit_status == 1
    (tmp_path / "known.toml").write_text(format_expectation("unsupported"))
    assert run_cli(tmp_path, *argv, "--expectations", "known.toml", faults=faults).exit_status == 0


def test_an_expectation_covers_only_its_own_kind_of_failure(tmp_path):
    (tmp_path / "known.toml").write_text(format_expectation("slow"))
    completed = run_cli(tmp_path, *SINGLE_CASE_ARGV, "--expectations", "known.toml", faults={"gelu": "wrong"})
    assert (completed.exit_status, completed.get_results()[0]["expected"]) == (1, False)
    assert "expected slow: upstream knows" in completed.output


def test_expectations_are_written_applied_and_removed(tmp_path):
    expectations_path = tmp_path / "knöwn failures.toml"
    user_entries = "# ours\n" + format_expectation("Crash", case="*/no-such-op/*")
    expectations_path.write_bytes(user_entries.replace("\n", "\r\n").encode("utf-8-sig"))
    update = ("expect", "ttsconform-results", "--file", expectations_path)
    assert run_cli(tmp_path, *SINGLE_CASE_ARGV, faults={"gelu": "wrong"}).exit_status == 1
    assert "1 added" in run_cli(tmp_path, *update).output

    completed = run_cli(
        tmp_path, *SINGLE_CASE_ARGV, "--expectations", expectations_path, faults={"gelu": "wrong"}
    )
    assert (completed.exit_status, completed.get_results()[0]["expected"], completed.get_verdicts()) == (
        0,
        True,
        {"wrong"},
    )
    assert "*/no-such-op/* matches no case" in completed.output

    assert (
        "now passes"
        in run_cli(tmp_path, *SINGLE_CASE_ARGV, "--expectations", expectations_path, faults={}).output
    )
    assert "1 removed" in run_cli(tmp_path, *update).output
    assert expectations_path.read_text("utf-8").strip() == user_entries.strip()


def test_a_baseline_turns_a_new_skip_red(tmp_path):
    argv = ["run", "--backend", "planted", "-k", TWO_OPS]
    assert run_cli(tmp_path, *argv, "--out", "before", faults={}).exit_status == 0
    completed = run_cli(tmp_path, *argv, "--baseline", "before", faults={"gelu": "unsupported"})
    assert completed.exit_status == 1
    assert "was pass, is unsupported" in completed.output


def test_a_budget_is_a_ceiling_and_one_that_matches_nothing_is_reported(tmp_path):
    budgets = '[[budget]]\ncase = "*/GELU/*"\nms = 1e-6\n[[budget]]\ncase = "*/gleu/*"\nms = 5\n'
    (tmp_path / "ours.toml").write_bytes(budgets.replace("\n", "\r\n").encode("utf-8-sig"))
    completed = run_cli(tmp_path, *SINGLE_CASE_ARGV, "--budgets", "ours.toml", "--realtime", faults={})
    (result,) = completed.get_results()
    assert result["verdict"] == ("noisy" if "too busy" in result["message"] else "slow")
    assert "your budget of 1e-06 ms" in result["message"]
    assert "--budgets ours.toml" in result["replay"]
    assert "*/gleu/* matches no timed case" in completed.output
    assert "RED: planted: --realtime found no whole stage" in completed.output


def test_backends_run_in_parallel(tmp_path):
    argv = [
        "--backend",
        "planted",
        "--backend",
        "twin",
        "-k",
        TWO_OPS,
        "-n",
        "2",
    ]
    completed = run_cli(tmp_path, "run", *argv, faults={"gelu": "wrong"})
    assert (completed.exit_status, completed.run["finished"], completed.run["running"]) == (1, True, [])
    assert completed.get_verdicts(backend="twin") == {"pass"}
    assert (
        completed.get_verdicts(backend="planted", op="gelu"),
        completed.get_verdicts(backend="planted", op="clamp"),
    ) == (
        {"wrong"},
        {"pass"},
    )


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        (["run", "--backend", "trch-cpu"], "unknown backend 'trch-cpu'"),
        (["run", "--require", "tpu"], "unknown backend 'tpu'"),
        (["run", "--model", "whisper"], "whisper"),
        (["run", "--golden", "damaged"], "damaged"),
        (["run", "--ggml-lib", "."], "ggml"),
        (["run", "--expectations", "misspelt.toml"], "unknown field `reasn`"),
        (["run", "--expectations", "absent.toml"], "cannot read absent.toml"),
        (["run", "--baseline", "misspelt.toml"], "not a results file"),
        (["run", "--out", "misspelt.toml"], "cannot write"),
        (["run", "-k", "gelu and"], "-k"),
        (["record", "--model", "qwen3-tts-0.6b", "--checkpoint", "."], "config.json"),
    ],
)
def test_bad_input_gets_one_clear_message(tmp_path, argv, cause):
    (tmp_path / "misspelt.toml").write_text(format_expectation("slow").replace("reason", "reasn"))
    tensors = min(
        shutil.copytree(SMOKE_DIRECTORY / "qwen3-tts-narrow", tmp_path / "damaged").glob("*.safetensors")
    )
    tensors.write_bytes(tensors.read_bytes()[:-1] + b"\x7f")
    completed = run_cli(tmp_path, *argv)
    assert completed.exit_status == 2
    (message,) = (line for line in completed.output.splitlines() if line and "no tests ran" not in line)
    assert cause in message
    assert not (tmp_path / "ttsconform-results").exists()


def test_backends_says_what_was_found_and_how_to_get_the_rest(tmp_path):
    lines = {line.split()[0]: line for line in run_cli(tmp_path, "backends").output.splitlines()}
    assert "found" in lines["ort-cpu"]
    assert "not-run" in lines["ort-migraphx"]
    assert "onnxruntime-migraphx" in lines["ort-migraphx"]
