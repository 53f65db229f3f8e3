"""A run is red unless it showed what its options asked for, and it says how much it checked."""

import json

import pytest
from helpers.cli_runner import SINGLE_CASE_ID, run_cli

from ttsconform.fixtures.ops.schemas import OPS

TWO_OPS = "narrow/vocoder and (gelu or add) and replay"
PLANTED = ("run", "--no-timing", "--backend", "planted")


def test_a_required_backend_needs_an_expectation_for_each_skip(tmp_path):
    faults = dict.fromkeys(OPS.keys() - {"add"}, "too-large")
    argv = [*PLANTED, "--require", "planted", "-k", TWO_OPS]
    completed = run_cli(tmp_path, *argv, faults=faults)
    assert completed.exit_status == 1
    assert "may skip no case; the first skip: no gelu here" in completed.output
    assert "partial" in completed.output
    run_cli(tmp_path, "expect", "ttsconform-results")
    assert run_cli(tmp_path, *argv, "--expectations", "expectations.toml", faults=faults).exit_status == 0


@pytest.mark.parametrize("fault", ["full-disk", "vanishes"])
def test_a_required_backend_that_stops_working_midway_is_red(tmp_path, fault):
    completed = run_cli(tmp_path, *PLANTED, "--require", "planted", "-k", TWO_OPS, faults={"gelu": fault})
    assert (completed.exit_status, completed.get_verdicts(op="gelu")) == (1, {"not-run"})
    assert ("No space left" if fault == "full-disk" else "the device is gone") in completed.output


def test_a_required_backend_with_only_expected_failures_is_red(tmp_path):
    argv = [*PLANTED, "-k", SINGLE_CASE_ID]
    run_cli(tmp_path, *argv, faults={"start": "abort"})
    run_cli(tmp_path, "expect", "ttsconform-results")
    argv += ["--expectations", "expectations.toml", "--require", "planted"]
    completed = run_cli(tmp_path, *argv, faults={"start": "abort"})
    assert completed.exit_status == 1
    assert "planted is required, and no case passed" in completed.output
    assert "0 of 1 backend passed" in (tmp_path / "ttsconform-results/summary.md").read_text("utf-8")


def test_a_backend_that_the_user_named_must_run(tmp_path):
    completed = run_cli(
        tmp_path, "run", "--backend", "ort-cpu", "--backend", "ort-migraphx", "-k", SINGLE_CASE_ID
    )
    assert (completed.exit_status, completed.get_verdicts(backend="ort-cpu")) == (1, {"pass"})
    assert "ort-migraphx was named with --backend, and could not run" in completed.output


def test_require_gpu_rejects_a_software_device(tmp_path):
    completed = run_cli(
        tmp_path, "run", "--no-timing", "--backend", "vulkan", "--require-gpu", "-k", SINGLE_CASE_ID
    )
    (info,) = completed.run["backends"]
    if info["unavailable"]:
        pytest.skip("needs a Vulkan driver")
    assert completed.exit_status == int(info["kind"] != "gpu")
    assert ("is a software device" in completed.output) == (info["kind"] != "gpu")


def test_a_mistyped_budget_is_red_under_require(tmp_path):
    (tmp_path / "budgets.toml").write_text('[[budget]]\ncase = "*/gleu/*"\nms = 5\n')
    argv = ["run", "--backend", "ort-cpu", "--require", "ort-cpu", "--budgets", "budgets.toml"]
    completed = run_cli(tmp_path, *argv, "-k", SINGLE_CASE_ID)
    assert completed.exit_status == 1
    assert "RED: the budget for * */gleu/* matches no timed case" in completed.output


def test_a_baseline_backend_that_is_no_longer_offered_is_red(tmp_path):
    argv = [*PLANTED, "-k", SINGLE_CASE_ID]
    baseline = run_cli(tmp_path, *argv, faults={}).run
    baseline["backends"].append(baseline["backends"][0] | {"name": "planted-gpu"})
    baseline["results"].append(baseline["results"][0] | {"backend": "planted-gpu"})
    (tmp_path / "baseline.json").write_text(json.dumps(baseline))
    completed = run_cli(tmp_path, *argv, "--baseline", "baseline.json", faults={})
    assert completed.exit_status == 1
    assert "planted-gpu ran in the baseline, and is no longer offered" in completed.output
    report = run_cli(
        tmp_path, "report", "ttsconform-results", "--baseline", "baseline.json", "--out", "report"
    )
    assert report.exit_status == 1


def test_every_output_states_the_coverage_and_the_contracts_in_force(tmp_path):
    selection = "narrow/talker_step and replay/f32"
    completed = run_cli(tmp_path, *PLANTED, "-k", selection, faults={"contract": "bf16"})
    node_counts = completed.run["goldens"][0]["node_counts"]
    checked_count = sum(result["calls"] for result in completed.get_results() if result["op"])
    assert checked_count == node_counts["talker_step"]
    texts = [completed.output]
    texts += [
        (tmp_path / "ttsconform-results" / name).read_text("utf-8")
        for name in ("index.html", "summary.md", "junit.xml")
    ]
    for text in texts:
        assert f"{checked_count} of {sum(node_counts.values())} nodes" in text
        assert "checked whole: talker_step; not checked whole: prefill" in text
        assert "bf16 operands, f32 sums, sin and cos within 1.0e+01" in text
    assert "GREEN (speed was not checked)" in completed.output
