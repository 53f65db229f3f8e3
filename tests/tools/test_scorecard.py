"""Tests the scorecard, and through it the suite: faults are detected, and no correct engine fails."""

import numpy as np
import pytest
from helpers.cli_runner import run_cli
from helpers.op_samples import build_node_graph

from ttsconform.fixtures.ops.schemas import OPS
from ttsconform.fixtures.ops.sources import LazyWeights, create_given_source, load_values, materialize_tensor
from ttsconform.golden.store import goldens_for
from ttsconform.runners.protocol import Unsupported, list_declared_contracts
from ttsconform.suites.api import collect_cases
from ttsconform.suites.cases.tiers import TIERS
from ttsconform.suites.cases.workload import Workload
from ttsconform.suites.checks.value_check import check_case_outputs, check_op_output
from ttsconform.suites.execution.scenario_session import ScenarioCase
from ttsconform.suites.results.schema import Result
from ttsconform.tools.scorecard.case_selection import list_affected_cases
from ttsconform.tools.scorecard.correct_variants import CORRECT_VARIANTS, PLAIN_VARIANT
from ttsconform.tools.scorecard.engine import KERNELS
from ttsconform.tools.scorecard.faults import FAULT_GROUPS, FAULTS
from ttsconform.tools.scorecard.faults.generated import GENERATED_GROUPS, GENERIC_FAULTS
from ttsconform.tools.scorecard.peer_rules import PEER_RULES, find_rejecting_rules
from ttsconform.tools.scorecard.runner import VARIANTS, VariantRunner
from ttsconform.tools.scorecard.score import Outcome, Score
from ttsconform.tools.scorecard.scoring import score_variant
from ttsconform.tools.scorecard.summary import format_score

SMOKE_TIER = TIERS["smoke"]
# The faults that one run of one smoke-tier graph exposes.
SINGLE_RUN_FAULTS = [
    fault
    for group_name, faults in FAULT_GROUPS.items()
    for fault in faults
    if fault.is_numerical_fault
    and group_name not in ("scenarios", "probed")
    and fault.name not in ("spent-input", "f16-activation-overflow")
]


@pytest.fixture(scope="module")
def cases():
    return collect_cases(goldens_for("smoke", []), SMOKE_TIER)


def run_workload(runner, workload):
    graph = workload.graph
    program = runner.load(graph, LazyWeights(graph, workload.sources))
    for name, spec in graph.inputs.items():
        program.write(name, materialize_tensor(workload.sources[name], spec))
    program.run(lambda index: None)
    return {name: program.read(name) for name in graph.outputs}


def generate_value_problems(variant, cases):
    """Yield each affected case's value problem, or "" if it has none.

    Only each case's first workload runs, in this process, which is much faster than using a worker.
    """
    runner = VariantRunner(variant)
    fast_cases = [
        case for case in cases if not isinstance(case, ScenarioCase) and (case.op or not case.has_true_widths)
    ]
    for case in list_affected_cases(variant, fast_cases):
        workload = case.workloads[0]
        contracts = [
            list_declared_contracts(runner, workload.graph, node)[-1] for node in workload.graph.nodes
        ]
        value_check = check_case_outputs(case, workload, contracts, run_workload(runner, workload))
        if value_check.problem and not value_check.range_overflow:
            yield f"{case.id}: {value_check.problem}"
        else:
            yield ""


def build_result(op, verdict="wrong", failing_op=None):
    return Result(id="", backend="", model="", stage="", op=op, verdict=verdict, failing_op=failing_op)


def test_catalog_has_a_fault_for_every_op():
    assert len(VARIANTS) == len(FAULTS) + sum(map(len, GENERATED_GROUPS.values())) + len(CORRECT_VARIANTS)
    assert len(FAULTS) >= 40
    assert {op for fault in FAULTS for op in fault.kernels} == set(OPS)
    assert len(GENERATED_GROUPS["generic"]) == len(GENERIC_FAULTS) * len(OPS)


@pytest.mark.parametrize(
    "name", ["probed-gain", "probed-f16-sums", "gain-slice", GENERATED_GROUPS["pairs"][5].name]
)
def test_fault_is_caught_through_worker(name, cases):
    op_cases = [
        case for case in cases if case.op and case.manifest.model.endswith("narrow") and case.kind == "replay"
    ]
    op_cases += [case for case in cases if case.op == "scale"]  # an op that the narrow model lacks
    assert score_variant(VARIANTS[name], op_cases, SMOKE_TIER).outcome == "caught"


def test_op_without_kernel_is_unsupported(monkeypatch):
    monkeypatch.delitem(KERNELS, "tanh")
    with pytest.raises(Unsupported, match="tanh"):
        VariantRunner(PLAIN_VARIANT).load(build_node_graph("tanh", [(2, 4)]), {})


@pytest.mark.parametrize("fault", SINGLE_RUN_FAULTS, ids=lambda fault: fault.name)
def test_smoke_tier_detects_numerical_fault(fault, cases):
    assert any(generate_value_problems(fault, cases))


@pytest.mark.parametrize("variant", CORRECT_VARIANTS, ids=lambda variant: variant.name)
def test_correct_variant_is_within_tolerance(variant, cases):
    small_cases = [
        case for case in cases if case.op and "length" not in case.kind and not case.has_true_widths
    ]
    problems = list(generate_value_problems(variant, small_cases))
    assert problems
    assert not any(problems), next(filter(None, problems))


def test_only_probe_detects_f16_positions(cases):
    fault = VARIANTS["f16-positions"]
    non_probe_cases = [case for case in cases if case.op and case.kind in ("replay", "ladder")]
    assert not any(generate_value_problems(fault, non_probe_cases))
    assert any(generate_value_problems(fault, [case for case in cases if case.kind == "far"]))


def test_true_width_activation_overflow_is_wrong():
    fault = VARIANTS["f16-activation-overflow"]
    graph = build_node_graph("linear", [(1, 64), (8, 64)]).with_weight_type("f16")
    x = np.ones((1, 64), np.float32)
    x[0, 5] = 1.4e5  # only the true-width golden has an activation this large
    workload = Workload(graph, {"x": create_given_source(x)})
    with np.errstate(all="ignore"):
        actual = fault.kernels["linear"](x, load_values(workload.sources["weight"], graph.specs["weight"]))
    value_check = check_op_output(workload, fault.contract, actual)
    assert not value_check.range_overflow
    assert "overflowed: the values reach 1.4e+05" in value_check.diagnosis


def test_error_on_later_run_is_detected(cases):
    op_cases = [case for case in cases if case.op and not isinstance(case, ScenarioCase)]
    score = score_variant(VARIANTS["spent-input"], op_cases, SMOKE_TIER)
    assert "on a later run" in score.detecting_result.message


def test_hanging_op_is_killed_and_other_ops_run(cases):
    selected_cases = [case for case in cases if case.op and (case.op != "clamp" or case.kind == "replay")]
    score = score_variant(VARIANTS["deadlock"], selected_cases, SMOKE_TIER)
    assert score.detecting_result.verdict == "hang"
    assert score.detecting_result.op == "clamp"
    assert score.false_alarms == []
    assert len({result.op for result in score.results}) == len(OPS)


def test_command_counts_detections_and_false_alarms_for_each_rule(tmp_path):
    selection = ["--only", "Tanh-GELU", "--only", "f16-tensors", "--only", "reset"]
    command = run_cli(tmp_path, "scorecard", "-n", 2, *selection, "--model", "qwen3-tts-narrow")
    assert command.exit_status == 0, command.output
    table_lines = [line for line in command.output.splitlines() if "|" in line]
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table_lines]
    counts = {rule_name: (caught, rejected) for rule_name, caught, rejected in rows}
    assert counts["ttsconform"] == ("1", "0")
    assert counts["cosine 0.999"] == ("0", "0")
    assert counts["assert_close"] == ("1", "1")
    assert "Of all 2 faults, the suite caught 2" in command.output


def test_fault_in_no_case_is_missed(tmp_path):
    command = run_cli(tmp_path, "scorecard", "--only", "default-slope", "--model", "qwen3-tts-narrow")
    assert command.exit_status == 1
    assert command.output.split()[0] == "MISSED"


@pytest.mark.parametrize(
    ("arguments", "message_part"), [("--only nonesuch", "--list"), ("-n 0", "1 or more")]
)
def test_invalid_argument_prints_one_line(tmp_path, arguments, message_part):
    command = run_cli(tmp_path, "scorecard", *arguments.split())
    assert command.exit_status == 2
    assert command.output.count("\n") == 1
    assert message_part in command.output


def test_values_outside_engine_range_count_for_no_rule():
    cases = collect_cases(goldens_for("smoke", ["qwen3-tts-narrow"]), SMOKE_TIER)
    case = next(
        case for case in cases if (case.op, case.kind, case.weight_type) == ("linear", "replay", "f16")
    )
    (workload,) = case.workloads
    overflowing_inputs = {
        name: create_given_source(np.full(spec.shape, 1.4e5)) for name, spec in workload.graph.inputs.items()
    }
    case.workloads = [Workload(workload.graph, workload.sources | overflowing_inputs)]
    score = score_variant(VARIANTS["f16-tensors"], [case], SMOKE_TIER)
    assert score.outcome == Outcome.NOT_RUN
    assert score.rejecting_rules == set()
    assert "0 of 1 cases checked" in format_score(score)


def test_detection_needs_expected_verdict_and_op():
    fault = VARIANTS["tanh-gelu"]
    attributed_results = [build_result("gelu"), build_result(None, failing_op="gelu"), build_result(None)]
    assert Score(fault, attributed_results).false_alarms == []
    assert not Score(fault, [build_result("gelu", "crash")]).detecting_result
    for misattributed_result in (build_result("add"), build_result(None, failing_op="add")):
        score = Score(fault, [misattributed_result])
        assert score.detecting_result is None
        assert score.false_alarms == [misattributed_result]
    assert Score(PLAIN_VARIANT, [build_result("add", "slow")]).false_alarms


@pytest.mark.parametrize("relative_error", [1e-7, 3e-6, 1.5e-5, 3e-4, 3e-3])
def test_peer_rules_agree_with_original_tools(relative_error):
    torch = pytest.importorskip("torch")
    onnx_runner = pytest.importorskip("onnx.backend.test.runner").Runner
    expected = np.linspace(-3, 3, 50, dtype=np.float32)
    actual = expected * np.float32(1 + relative_error)
    assertions = {
        "assert_close": lambda: torch.testing.assert_close(torch.tensor(actual), torch.tensor(expected)),
        "ONNX backend test": lambda: onnx_runner.assert_similar_outputs(
            [expected], [actual], rtol=1e-3, atol=1e-7
        ),
    }
    for rule_name, assert_accepted in assertions.items():
        if rule_name in find_rejecting_rules(actual, expected, "add", "f32"):
            with pytest.raises(AssertionError):
                assert_accepted()
        else:
            assert_accepted()
    assert find_rejecting_rules(actual * np.nan, expected, "add", "f32") == set(PEER_RULES)
