"""Each scenario passes on a correct engine, and detects an injected fault of its kind."""

import os
import shlex
from dataclasses import replace

import numpy as np
import pytest
from helpers.cli_runner import TESTS_DIRECTORY, run_cli
from helpers.variant_backend import BACKEND

from ttsconform.fixtures.ops.oracle.propagation import compute_exact_outputs
from ttsconform.golden.store import goldens_for
from ttsconform.suites.api import ConformanceRun, collect_cases
from ttsconform.suites.cases.tiers import TIERS
from ttsconform.suites.execution.scenario_session import ScenarioCase
from ttsconform.suites.scenarios.graph_rewrites import insert_views, pack_projections, split_swiglu
from ttsconform.suites.scenarios.recorded_stage import RecordedStage
from ttsconform.tools.scorecard.faults import FAULT_GROUPS

GOLDENS = goldens_for("smoke", [])
SCENARIO_CASES = [
    case for tier in TIERS.values() for case in collect_cases(GOLDENS, tier) if isinstance(case, ScenarioCase)
]
# (fault name, a part of the id of the case that must detect it, expected verdict, a part of the message)
DETECTIONS = [
    ("tile-tail", "snake/seeded/scenario-tails", "wrong", "at a length of 65"),
    ("batch-stride", "conv_transpose1d/seeded/scenario-batch", "wrong", "batch of two"),
    ("grid-limit", "conv_transpose1d/seeded/scenario-grid-limit", "wrong", "at 65,536 samples"),
    ("long-copy", "transpose/seeded/scenario-two-minutes", "crash", "at 2,880,000 samples"),
    ("one-frame", "scenario-new-lengths", "wrong", "at 1 frames"),
    ("nan-at-zero", "gelu/seeded/scenario-sweep", "wrong", "from -400 to 400"),
    ("silent-block", "linear/seeded/scenario-silence/q8_0", "wrong", "on silence"),
    ("group-of-five", "scenario-heads/", "wrong", "in groups of 5"),
    ("baked-mask", "step/scenario-generation", "wrong", "teacher-forced"),
    ("leaky-mask", "scenario-step-by-step", "wrong", "garbage in its unused rows"),
    ("suffix-mask", "scenario-prefix-reuse", "wrong", "a cached prefix"),
    ("full-cache", "scenario-growing-cache", "wrong", "by a row"),
    ("full-cache", "scenario-bucketed-cache", "wrong", "by 16 rows"),
    ("2048-keys", "scenario-long-cache", "wrong", "at 2,049 cached rows"),
    ("graph-overflow", "scenario-long-prompt", "crash", "at 1,024 rows"),
    ("cache-for-each-row", "scenario-long-prompt", "leak", "MiB more than at 256"),
    ("f16-cache", "scenario-long-prompt", "wrong", "at 256 rows"),
    ("f16-dropped-key", "scenario-long-prompt", "wrong", "at 256 rows"),
    ("slice-offset", "scenario-packed", "wrong", "from one product"),
    ("fused-gate", "scenario-unfused/", "wrong", "as two ops"),
    ("view-offset", "scenario-views/", "wrong", "views"),
    ("seam-trim", "scenario-chunks-4", "wrong", "frames 4 to 7"),
    ("seam-trim", "scenario-chunks-300", "wrong", "frames 300 to 599"),
    ("late-upload", "scenario-repeats", "wrong", "on request 2"),
    ("late-upload", "scenario-utterances", "wrong", "on request 2"),
    ("late-upload", "frame/scenario-generation", "wrong", "on request 2"),
    ("race", "scenario-repeats", "wrong", "on request"),
    ("freed-buffer", "scenario-a-b-a", "wrong", "right at first, but after a larger graph ran"),
    ("dirty-padding", "scenario-dirty-memory", "wrong", "held NaN"),
    ("leak-each-call", "scenario-leak-calls", "leak", "host memory grows by 2"),
    ("leak-each-shape", "scenario-leak-shapes", "leak", "host memory grows by 2"),
    ("device-leak", "scenario-leak-shapes", "leak", "device memory grows by 1,024 KiB per shape"),
    ("device-pool", "scenario-leak-shapes", "pass", "stopped growing within 32 shapes"),
]


def find_case(id_part):
    """Return the matching case of the lowest tier that has one."""
    return next(case for case in SCENARIO_CASES if id_part in case.id)


@pytest.fixture(scope="module")
def conformance_run():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(TESTS_DIRECTORY), prepend=os.pathsep)
        with ConformanceRun([BACKEND], TIERS["smoke"], timeout_seconds=60) as run:
            yield run


@pytest.mark.parametrize(("fault_name", "id_part", "expected_verdict", "message_part"), DETECTIONS)
def test_scenario_passes_correct_engine_and_detects_fault(
    conformance_run, fault_name, id_part, expected_verdict, message_part
):
    case = find_case(id_part)
    correct_result = conformance_run.run_case(BACKEND.name, case)
    assert correct_result.verdict in ("pass", "noisy"), correct_result.message
    assert correct_result.accuracy.checked_count > 0
    faulty_result = conformance_run.run_case(BACKEND.name, replace(case, mode=fault_name))
    assert faulty_result.verdict == expected_verdict
    assert message_part in faulty_result.message


def test_every_scenario_fault_has_a_detection_test():
    tested_names = {fault_name for fault_name, *_ in DETECTIONS}
    assert {fault.name for fault in FAULT_GROUPS["scenarios"]} <= tested_names


def test_wrong_scenario_names_failing_node(conformance_run):
    case = replace(find_case("scenario-prefix-reuse"), mode="suffix-mask")
    result = conformance_run.run_case(BACKEND.name, case)
    assert result.failing_op == "attention"
    assert "talker.model.layers.0.self_attn" in result.diagnosis


def test_generation_reports_token_agreement_and_drift(conformance_run):
    result = conformance_run.run_case(BACKEND.name, find_case("step/scenario-generation"))
    assert "34 of 34 tokens" in result.message
    assert result.layers[0][0] == "position 0"
    assert all(0 < error < 1e-5 for _, error in result.layers)


@pytest.mark.parametrize("rewrite", [pack_projections, split_swiglu, insert_views])
def test_rewrite_changes_graph_and_preserves_outputs(rewrite):
    golden = GOLDENS[0]
    for recording in golden.manifest.recordings:
        if recording.op or recording.stage == "code_predictor":
            continue
        workload = rewrite(RecordedStage(golden, recording).recorded_workload)
        assert len(workload.graph.nodes) > len(recording.graph.nodes)
        for name, actual in compute_exact_outputs(workload.graph, workload.sources).items():
            np.testing.assert_allclose(actual, golden.tensor(recording.oracle[name]), rtol=0, atol=1e-9)


@pytest.mark.parametrize("tier_name", TIERS)
def test_case_ids_are_unique_and_keyword_selects_scenarios(tier_name):
    cases = collect_cases(GOLDENS, TIERS[tier_name])
    assert len({case.id for case in cases}) == len(cases)
    assert all(("scenario" in case.id) == isinstance(case, ScenarioCase) for case in cases)
    assert not any("workloads" in vars(case) for case in cases)  # collection builds no workload


def test_scenarios_pass_on_pytorch_in_each_mode(tmp_path):
    command = run_cli(tmp_path, "run", "--backend", "torch-cpu", "--require", "torch-cpu", "-k", "scenario")
    assert command.get_verdicts() <= {"pass", "noisy"}, command.output
    passed_kinds = {result["kind"] for result in command.get_results(verdict="pass")}
    assert {"scenario-heads-plain", "scenario-f16-cache", "scenario-views-kept"} <= passed_kinds
    assert not command.get_results(kind="scenario-graph-replay")
    (f16_result,) = command.get_results(kind="scenario-f16-cache")
    (f32_result,) = command.get_results(kind="scenario-step-by-step")
    assert f16_result["layers"][0][1] > 30 * f32_result["layers"][0][1]


def test_slow_first_request_is_reported_and_replayable(tmp_path):
    argv = ["--tier", "standard", "--model", "qwen3-tts-narrow", "-k", "first-audio"]
    command = run_cli(tmp_path, "run", "--backend", "planted", *argv, faults={"clamp": "cold"})
    (result,) = command.get_results()
    assert result["verdict"] == ("noisy" if "too busy" in result["message"] else "slow")
    assert "the first vocoder takes" in result["message"]
    (replayed_result,) = run_cli(tmp_path, *shlex.split(result["replay"])[1:], faults={}).get_results()
    assert replayed_result["id"] == result["id"]
    assert replayed_result["verdict"] in ("pass", "noisy")
    assert "the first 4 frames take" in replayed_result["message"]
