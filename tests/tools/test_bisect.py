"""`ttsconform bisect`, on a ggml fork with an injected fault."""

import subprocess

import pytest
from helpers.cli_runner import COMMAND, run_cli
from helpers.ggml_fork import (
    FORK_CASE_ID,
    ZERO_TAIL_FAULT,
    build_fork,
    requires_compiler,
    requires_ggml_build,
    write_fork,
)

pytestmark = [requires_ggml_build, requires_compiler]

GIT_COMMAND = [
    "git",
    *("-c", "user.name=test"),
    *("-c", "user.email=test@example.invalid"),
    *("-c", "commit.gpgsign=false"),
]
BISECT_ARGV = ["bisect", FORK_CASE_ID, "--backend", "ggml-cpu", "--ggml-lib", "."]
UNDEFINED_SYMBOL_FAULT = "extern int missing; missing++;"


def run_bisect(directory, *argv):
    return run_cli(directory, *BISECT_ARGV, *argv)


def run_git(directory, *argv):
    process = subprocess.run([*GIT_COMMAND, *argv], cwd=directory, check=True, capture_output=True, text=True)
    return process.stdout


def test_git_bisect_run_finds_first_bad_commit_among_broken_commits(tmp_path):
    fault_sources = ["", "", f"/* first bad commit */ {ZERO_TAIL_FAULT}", ZERO_TAIL_FAULT]
    fault_sources += [UNDEFINED_SYMBOL_FAULT, "this is not C"]
    fault_sources += [ZERO_TAIL_FAULT] * 5
    run_git(tmp_path, "init")
    for index, fault_source in enumerate(fault_sources):
        build_command = write_fork(tmp_path, f"{fault_source} /* {index} */")
        run_git(tmp_path, "add", "fork.c")
        run_git(tmp_path, "commit", "-m", f"commit {index}")
    run_git(tmp_path, "bisect", "start", "HEAD", f"HEAD~{len(fault_sources) - 1}")
    test_command = [*COMMAND, *BISECT_ARGV, "--git", "wrong", "--build", build_command]
    output = run_git(tmp_path, "bisect", "run", *test_command)
    assert run_git(tmp_path, "log", "-1", "--format=%s", "refs/bisect/bad") == "commit 2\n"
    assert "is the first bad commit" in output
    assert "skip: the build failed" in output


@pytest.mark.parametrize("fault_source", [UNDEFINED_SYMBOL_FAULT, "abort();"])
def test_commit_that_does_not_load_or_fails_differently_is_skipped(tmp_path, fault_source):
    assert run_bisect(build_fork(tmp_path, fault_source), "--git", "wrong").exit_status == 125


@pytest.mark.parametrize("argv", [["no-such-case"], [FORK_CASE_ID, "--no-such-option"]])
def test_invalid_command_aborts_git_bisect(tmp_path, argv):
    assert run_cli(tmp_path, "bisect", *argv, "--backend", "ggml-cpu", "--git", "wrong").exit_status == 128


def test_switch_that_clears_failure_is_reported(tmp_path):
    completed = run_bisect(build_fork(tmp_path, f'if (!getenv("GGML_CPU_DISABLE_FUSION")) {ZERO_TAIL_FAULT}'))
    assert completed.exit_status == 0, completed.output
    assert completed.output.endswith("Cleared by: GGML_CPU_DISABLE_FUSION=1\n"), completed.output


def test_required_switch_combination_is_reported(tmp_path):
    fork_directory = build_fork(tmp_path, f'if (!getenv("A") || !getenv("B")) {ZERO_TAIL_FAULT}')
    completed = run_bisect(fork_directory, "--switch=A=1", "--switch=B=1")
    assert completed.exit_status == 0, completed.output
    assert completed.output.endswith("Cleared by: A=1 B=1\n"), completed.output


def test_intermittent_failure_is_not_attributed_to_switch(tmp_path):
    # The first run with the switch removes the fault permanently.
    fault_source = (
        f'if (!getenv("A") && system("test -e fixed")) {{ {ZERO_TAIL_FAULT} }} else system("touch fixed");'
    )
    completed = run_bisect(build_fork(tmp_path, fault_source), "--switch=A=1")
    assert completed.exit_status == 1, completed.output
    assert "is intermittent" in completed.output


def test_failure_that_no_switch_clears_is_reported(tmp_path):
    completed = run_bisect(build_fork(tmp_path, ZERO_TAIL_FAULT), "--switch=A=1")
    assert completed.exit_status == 1, completed.output
    assert "No switch clears it" in completed.output
