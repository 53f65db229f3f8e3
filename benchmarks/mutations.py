"""Disables each check in turn, in a temporary copy of the source, and shows that a test then fails.

    python benchmarks/mutations.py [NAME]...

Each mutation's tests must first pass on the unmodified copy. The exit status is 1 if any mutation is not
detected. tests/test_mutations.py checks that every mutation still matches the source and names a test.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = ("fixtures", "golden", "runners", "suites", "tools")
# The copied package goes inside tests/, because that directory is on the path of every test's subprocess.
IMPORT_DIRECTORY_NAME = "tests"
DETECTED = "detected"


class Edit(NamedTuple):
    """A regular expression that must match the source exactly once, and its `re.sub` replacement."""

    pattern: str
    replacement: str


class Mutation(NamedTuple):
    """An edit of `source_path` that must fail a test in `test_path` that `pytest -k test_keyword` selects."""

    name: str
    source_path: str
    edit: Edit
    test_path: str
    test_keyword: str


def stub_function(function_name: str, return_value: str = "None") -> Edit:
    """Create an edit that makes a function return the expression `return_value` immediately."""
    return Edit(rf"(def {function_name}\((?s:.*?):\n)( +)", rf"\1\2return {return_value}\n\2")


def replace_text(text: str, replacement: str) -> Edit:
    """Create an edit that replaces the literal `text`."""
    return Edit(re.escape(text), replacement)


TOLERANCE = "suites/checks/tolerance.py"
VALUE_CHECK = "suites/checks/value_check.py"
EXPECTED_VALUES = "suites/checks/expected_values.py"
ROOFLINE = "suites/checks/roofline.py"
LATENCY_CHECK = "suites/checks/latency_check.py"
CASE_EXECUTOR = "suites/execution/case_executor.py"
RUN_STATUS = "suites/results/run_status.py"

TOLERANCE_TESTS = "tests/suites/checks/test_tolerance.py"
LATENCY_TESTS = "tests/suites/execution/test_latency.py"
SCENARIO_TESTS = "tests/suites/scenarios/test_scenarios.py"
SCORECARD_TESTS = "tests/tools/test_scorecard.py"
FAULT_TESTS = "tests/integration/test_injected_faults.py"
RULE_TESTS = "tests/integration/test_verdict_rules.py"
RUN_TESTS = "tests/integration/test_run.py"

UNLIMITED_CEILING = 'Ceiling(1e9, "")'
MUTATIONS = [
    Mutation(
        "checksum",
        "suites/checks/unsampled_positions.py",
        stub_function("find_wrong_positions"),
        RULE_TESTS,
        "between_the_sampled",
    ),
    Mutation("gain", TOLERANCE, stub_function("_check_gain", '""'), RULE_TESTS, "too_loud"),
    Mutation(
        "submission", LATENCY_CHECK, stub_function("find_submission_violation"), RULE_TESTS, "one_submission"
    ),
    Mutation(
        "read-wait",
        "runners/isolation/program_monitor.py",
        stub_function("measure_wait_seconds", "0"),
        RULE_TESTS,
        "returns_early",
    ),
    Mutation(
        "contract-probe",
        "suites/execution/contract_probe.py",
        stub_function("_probe_node", "candidates[-1]"),
        RULE_TESTS,
        "probe_finds",
    ),
    Mutation(
        "calibration-failure",
        RUN_STATUS,
        stub_function("_list_calibration_failures", "[]"),
        RULE_TESTS,
        "during_calibration",
    ),
    Mutation(
        "element",
        TOLERANCE,
        replace_text("if accuracy.mismatch_count:", "if False:"),
        TOLERANCE_TESTS,
        "beyond_its_bound",
    ),
    Mutation(
        "nan",
        TOLERANCE,
        replace_text("np.fmin(ratios,", "np.minimum(ratios,"),
        TOLERANCE_TESTS,
        "beyond_its_bound",
    ),
    Mutation(
        "rms", TOLERANCE, replace_text("elif rms_ratio > 1:", "elif False:"), TOLERANCE_TESTS, "rms_limit"
    ),
    Mutation(
        "shape",
        TOLERANCE,
        replace_text("actual.shape != expected.value.shape", "False"),
        TOLERANCE_TESTS,
        "broadcast",
    ),
    Mutation("op-shape", VALUE_CHECK, stub_function("check_output_shape"), TOLERANCE_TESTS, "broadcast"),
    Mutation(
        "audio-window",
        TOLERANCE,
        stub_function("_check_audio_windows", '""'),
        TOLERANCE_TESTS,
        "window_limit",
    ),
    Mutation("token", TOLERANCE, stub_function("_check_top_token", '""'), TOLERANCE_TESTS, "logits"),
    Mutation(
        "unsampled-nan",
        VALUE_CHECK,
        replace_text("np.isfinite(actual).all()", "True"),
        TOLERANCE_TESTS,
        "any_nan",
    ),
    Mutation(
        "exact-probe",
        EXPECTED_VALUES,
        replace_text("if is_exact:", "if False:"),
        TOLERANCE_TESTS,
        "exact_probe",
    ),
    Mutation(
        "stage",
        TOLERANCE,
        replace_text("STAGE_SIGMAS = 2.0", "STAGE_SIGMAS = 1e9"),
        TOLERANCE_TESTS,
        "stage_is_checked",
    ),
    Mutation(
        "stage-cap",
        TOLERANCE,
        replace_text("STAGE_SIGMA = 0.2", "STAGE_SIGMA = 1e9"),
        TOLERANCE_TESTS,
        "all_zero_stage",
    ),
    Mutation(
        "blame", VALUE_CHECK, stub_function("find_first_wrong_node"), TOLERANCE_TESTS, "stage_is_checked"
    ),
    Mutation(
        "probes", "suites/cases/probes.py", stub_function("generate_probes"), SCORECARD_TESTS, "only_probe"
    ),
    Mutation(
        "later-run",
        CASE_EXECUTOR,
        stub_function("_find_wrong_timed_run"),
        SCORECARD_TESTS,
        "later_run",
    ),
    Mutation(
        "roofline",
        ROOFLINE,
        stub_function("compute_roofline_ceiling", UNLIMITED_CEILING),
        LATENCY_TESTS,
        "vocoder_far",
    ),
    Mutation("one-row", ROOFLINE, stub_function("_is_one_row_product", "False"), LATENCY_TESTS, "one_row"),
    Mutation(
        "sibling",
        ROOFLINE,
        stub_function("compute_sibling_ceiling", UNLIMITED_CEILING),
        LATENCY_TESTS,
        "far_slower",
    ),
    Mutation(
        "cold", LATENCY_CHECK, stub_function("find_cold_violation"), LATENCY_TESTS, "slow_first_prefill"
    ),
    Mutation(
        "growth", LATENCY_CHECK, stub_function("find_growth_violation"), FAULT_TESTS, "quadratic_op_is_slow"
    ),
    Mutation(
        "remeasure",
        "suites/execution/latency.py",
        replace_text("repeat_timing(context, timing)", "pass"),
        LATENCY_TESTS,
        "does_not_repeat",
    ),
    Mutation(
        "noisy",
        LATENCY_CHECK,
        replace_text("if is_contended and", "if False and"),
        LATENCY_TESTS,
        "busy_machine",
    ),
    Mutation(
        "doubtful-rates",
        LATENCY_CHECK,
        stub_function("check_calibration_quality", 'CheckResult("latency", "pass")'),
        LATENCY_TESTS,
        "unreliable_rates",
    ),
    Mutation(
        "budget",
        LATENCY_CHECK,
        replace_text("in self.budgets\n", "in ()\n"),
        RUN_TESTS,
        "budget_is_a_ceiling",
    ),
    Mutation(
        "prediction", CASE_EXECUTOR, stub_function("_check_predicted_timeout"), FAULT_TESTS, "before_watchdog"
    ),
    Mutation(
        "approach",
        "suites/execution/size_ramp.py",
        stub_function("ramp_up_workload"),
        FAULT_TESTS,
        "before_watchdog",
    ),
    Mutation(
        "deadline",
        "runners/isolation/process.py",
        replace_text("time.monotonic() + timeout_seconds", "time.monotonic() + 1e9"),
        SCORECARD_TESTS,
        "hanging_op",
    ),
    Mutation(
        "device-proof",
        "runners/isolation/supervisor.py",
        stub_function("_verify_device"),
        FAULT_TESTS,
        "unrecovered_device",
    ),
    Mutation(
        "hold-back", CASE_EXECUTOR, stub_function("_reject_hanging_ops"), FAULT_TESTS, "after_its_op_hangs"
    ),
    Mutation(
        "scenario",
        "suites/execution/scenario_session.py",
        stub_function("check_outputs"),
        SCENARIO_TESTS,
        "names_failing_node",
    ),
    Mutation(
        "leak",
        "suites/checks/memory_check.py",
        stub_function("list_growing_memory_kinds", "[]"),
        SCENARIO_TESTS,
        "leak-each-call",
    ),
    Mutation(
        "first-audio",
        "suites/scenarios/cold_start.py",
        replace_text("if violation:", "if False:"),
        SCENARIO_TESTS,
        "slow_first_request",
    ),
    Mutation(
        "empty-run",
        RUN_STATUS,
        replace_text("not any(map(is_conclusive, run.results))", "False"),
        RUN_TESTS,
        "empty_run",
    ),
    Mutation("red-run", RUN_STATUS, stub_function("is_failure", "False"), RUN_TESTS, "only_its_own_kind"),
]


def apply_mutation(mutation: Mutation, source: str) -> str:
    """Return the mutated `source`. Raise ValueError unless the pattern matches exactly once."""
    mutated_source, match_count = re.subn(mutation.edit.pattern, mutation.edit.replacement, source)
    if match_count != 1:
        raise ValueError(
            f"{mutation.edit.pattern!r} has {match_count} matches in {mutation.source_path}, expected 1"
        )
    compile(mutated_source, mutation.source_path, "exec")  # a syntax error would fail any test
    return mutated_source


def get_package_directory(copy_directory: Path) -> Path:
    """Return the directory of the `ttsconform` package in the copy."""
    return copy_directory / IMPORT_DIRECTORY_NAME / "ttsconform"


def copy_source_tree(copy_directory: Path) -> None:
    """Copy the packages, the tests and the pytest configuration to `copy_directory`."""
    ignore_caches = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "tests", copy_directory / "tests", ignore=ignore_caches)
    for package in PACKAGES:
        shutil.copytree(ROOT / package, get_package_directory(copy_directory) / package, ignore=ignore_caches)
    shutil.copy(ROOT / "pyproject.toml", copy_directory)


def run_tests(copy_directory: Path, test_path: str, test_keyword: str) -> int:
    """Run the selected tests on the copy, and return pytest's exit status."""
    command = [sys.executable, "-m", "pytest", "-x", "-q", test_path, "-k", test_keyword]
    environment = os.environ | {
        "PYTHONPATH": str(copy_directory / IMPORT_DIRECTORY_NAME),
        "PYTHONDONTWRITEBYTECODE": "1",  # cached bytecode could hide an edit
    }
    process = subprocess.run(command, cwd=copy_directory, env=environment, capture_output=True, check=False)
    return process.returncode


run_unmodified_tests = cache(run_tests)  # several mutations share their tests


def check_mutation(copy_directory: Path, mutation: Mutation) -> str:
    """Run the mutation's tests without and with it. Return DETECTED, or why it was not detected."""
    path = get_package_directory(copy_directory) / mutation.source_path
    source = path.read_text("utf-8")
    try:
        mutated_source = apply_mutation(mutation, source)
    except ValueError as error:
        return f"NOT APPLIED: {error}"
    exit_status = run_unmodified_tests(copy_directory, mutation.test_path, mutation.test_keyword)
    if exit_status != pytest.ExitCode.OK:
        return f"TESTS FAIL WITHOUT THE MUTATION (pytest exit status {exit_status})"
    path.write_text(mutated_source, "utf-8")
    exit_status = run_tests(copy_directory, mutation.test_path, mutation.test_keyword)
    path.write_text(source, "utf-8")
    if exit_status != pytest.ExitCode.TESTS_FAILED:
        return f"NOT DETECTED (pytest exit status {exit_status})"
    return DETECTED


def main(names: Sequence[str]) -> int:
    """Check the mutations in `names`, or all if it is empty, and return the exit status."""
    unknown_names = set(names) - {mutation.name for mutation in MUTATIONS}
    if unknown_names:
        sys.exit(f"no mutation is named {min(unknown_names)}")
    mutations = [mutation for mutation in MUTATIONS if not names or mutation.name in names]
    outcomes = []
    with tempfile.TemporaryDirectory() as directory_name:
        copy_directory = Path(directory_name)
        copy_source_tree(copy_directory)
        for mutation in mutations:
            outcome = check_mutation(copy_directory, mutation)
            outcomes.append(outcome)
            print(
                f"{mutation.name:<16}{outcome}  {mutation.test_path} -k {mutation.test_keyword}", flush=True
            )
    detected_count = outcomes.count(DETECTED)
    print(f"{detected_count} of {len(mutations)} mutations made a test fail")
    return 0 if detected_count == len(mutations) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
