"""`ttsconform bisect`: find the engine switch that clears a failure, or test a commit for `git bisect`."""

import argparse
import os
import subprocess
import sys
import traceback
from collections.abc import Sequence
from enum import IntEnum
from unittest.mock import patch

from ttsconform.fixtures.errors import InputError
from ttsconform.suites.api import RunOptions
from ttsconform.suites.plugin.options import read_options
from ttsconform.suites.results.schema import FAILING_VERDICTS, Result, Verdict
from ttsconform.tools.repro.target import (
    DEVICE_RESET_VERDICTS,
    LATENCY_VERDICTS,
    ReproTarget,
    add_target_arguments,
    find_case,
    require_failure,
)

type Variables = dict[str, str]  # environment variables that are set together


class GitBisectStatus(IntEnum):
    """The exit statuses that `git bisect run` interprets."""

    GOOD = 0
    BAD = 1
    SKIP = 125
    ABORT = 128


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    add_target_arguments(parser)
    mode_group = parser.add_mutually_exclusive_group()
    mode_group.add_argument(
        "--switch",
        action="append",
        type=_parse_switch,
        metavar="NAME=VALUE",
        help="an environment variable to try instead of the engine's known switches; repeats",
    )
    mode_group.add_argument(
        "--git",
        choices=FAILING_VERDICTS,
        metavar="VERDICT",
        help="test one commit for `git bisect run`: it is bad if the case gets this verdict",
    )
    parser.add_argument(
        "--build", metavar="COMMAND", help="with --git: a shell command that builds the commit"
    )


def main(arguments: argparse.Namespace) -> int:
    """Run the command. Return a GitBisectStatus with --git, and otherwise 0 if a switch was found."""
    if not arguments.git:
        if arguments.build:
            raise InputError("--build requires --git")
        is_cleared = search_switches(read_options(arguments), arguments.id, arguments.switch or ())
        return 0 if is_cleared else 1
    # No exception may escape: any exit status from 1 to 127 but 125 would mark this commit as bad.
    try:
        return classify_commit(read_options(arguments), arguments.id, arguments.git, arguments.build)
    except InputError as error:
        print(f"ttsconform: {error}", file=sys.stderr)
    except Exception:
        traceback.print_exc()
    return GitBisectStatus.ABORT


def classify_commit(
    options: RunOptions, id_substring: str, bad_verdict: Verdict, build_command: str | None
) -> GitBisectStatus:
    """Run `build_command` in a shell, and classify the commit by whether the case gets `bad_verdict`."""
    case = find_case(options, id_substring)
    if build_command and subprocess.run(build_command, shell=True, check=False).returncode:
        print("skip: the build failed")
        return GitBisectStatus.SKIP
    try:
        result = ReproTarget(options, case).run_case()
    except InputError as error:
        print(f"skip: {error}")
        return GitBisectStatus.SKIP
    is_worse_than_slow = bad_verdict == "slow" and result.verdict == "would-hang"
    if result.verdict == bad_verdict or is_worse_than_slow:
        status = GitBisectStatus.BAD
    elif _is_verdict_excluded(bad_verdict, result):
        status = GitBisectStatus.GOOD
    else:
        status = GitBisectStatus.SKIP
    print(f"{status.name.lower()}: {result.verdict} {result.message}".strip())
    return status


def search_switches(options: RunOptions, id_substring: str, user_switches: Sequence[Variables]) -> bool:
    """Print the switches that clear the failure of a case, and return whether there is one.

    If `user_switches` is empty, the backend's known switches are tried.
    """
    target = ReproTarget(options, find_case(options, id_substring))
    backend = target.backend
    switches = user_switches or [{name: value} for name, value in backend.switches.items()]
    if not switches:
        raise InputError(f"no switch of {backend.name} is known; name yours with --switch NAME=VALUE")
    original = target.run_case()
    require_failure(original)
    print(f"{original.verdict} with no switch: {original.message}", flush=True)
    if original.verdict in DEVICE_RESET_VERDICTS and backend.family != "cpu" and not user_switches:
        listing = " ".join(map(_format_variables, switches))
        raise InputError(f"each run may reset the GPU, so choose a few with --switch, from: {listing}")

    workarounds = [switch for switch in switches if _is_cleared_by(switch, target, original.verdict)]
    if not workarounds and (combination := _find_combination(switches, target, original.verdict)):
        workarounds = [combination]
    if not workarounds:
        print("No switch clears it.")
        return False
    repeated = target.run_case()
    if repeated.verdict != original.verdict:
        print(
            f"With no switch it is now {repeated.verdict}: "
            "the failure is intermittent, so no switch is reported."
        )
        return False
    print(f"Cleared by: {', or '.join(map(_format_variables, workarounds))}")
    return True


def _find_combination(switches: Sequence[Variables], target: ReproTarget, verdict: Verdict) -> Variables:
    """Try all `switches` together, and drop each that is not needed. Return {} if `verdict` remains."""
    combination = {name: value for switch in switches for name, value in switch.items()}
    if len(combination) < 2 or not _is_cleared_by(combination, target, verdict):
        return {}
    for dropped_name in list(combination):
        subset = {name: value for name, value in combination.items() if name != dropped_name}
        if len(subset) > 1 and _is_cleared_by(subset, target, verdict):
            combination = subset
    return combination


def _is_cleared_by(variables: Variables, target: ReproTarget, verdict: Verdict) -> bool:
    """Return whether two runs with `variables` both exclude `verdict`, and print the first one's verdict.

    With a single run, an intermittent failure could be attributed to any switch.
    """
    with patch.dict(os.environ, variables):
        result = target.run_case()
        is_cleared = _is_verdict_excluded(verdict, result)
        if is_cleared:
            is_cleared = _is_verdict_excluded(verdict, target.run_case())
    print(f"  {result.verdict:<11} {_format_variables(variables)}", flush=True)
    return is_cleared


def _is_verdict_excluded(verdict: Verdict, result: Result) -> bool:
    """Return whether `result` shows that the failure `verdict` is absent.

    Correct values exclude a failure that is not about time or memory, however long they took.
    """
    if result.verdict == "pass":
        return True
    has_correct_values = result.verdict in ("noisy", "slow") and result.time_ms is not None
    if verdict == "would-hang":
        # A fixed kernel may be far below the watchdog timeout and still be slow.
        return has_correct_values and result.verdict == "slow"
    has_run_all_lengths = all(point.state != "predicted" for point in result.sweep_points)
    return has_correct_values and has_run_all_lengths and verdict not in (*LATENCY_VERDICTS, "leak")


def _parse_switch(text: str) -> Variables:
    name, separator, value = text.partition("=")
    if not name or not separator:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    return {name: value}


def _format_variables(variables: Variables) -> str:
    return " ".join(f"{name}={value}" for name, value in variables.items())
