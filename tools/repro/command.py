"""`ttsconform repro`: shrink a failure, and write a directory to attach to an upstream report."""

import argparse
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ttsconform.fixtures.errors import InputError
from ttsconform.runners.isolation.supervisor import START_TIMEOUT_SECONDS
from ttsconform.suites.api import RunOptions
from ttsconform.suites.cases.workload import format_shapes
from ttsconform.suites.execution.scenario_session import ScenarioCase
from ttsconform.suites.plugin.options import read_options
from ttsconform.suites.results.privacy import create_redactor
from ttsconform.suites.results.schema import Result
from ttsconform.tools.repro.report import format_report
from ttsconform.tools.repro.script import FAULT_MARKER, SCRIPT_FILE_NAME, write_script
from ttsconform.tools.repro.shrinking import Shrinker
from ttsconform.tools.repro.target import (
    DEVICE_RESET_VERDICTS,
    LATENCY_VERDICTS,
    ReproTarget,
    add_target_arguments,
    find_case,
    require_failure,
)

DEFAULT_REPRO_DIRECTORY = Path("ttsconform-repro")
SUPPORTED_VERDICTS = ("wrong", "crash", *DEVICE_RESET_VERDICTS, *LATENCY_VERDICTS)
PYTHON_EXIT_STATUSES = (0, 1, 2)  # success, an exception and a usage error


class ScriptOutcome(NamedTuple):
    """Whether the generated script reproduces the fault, and what it prints."""

    is_reproduced: bool
    output: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    add_target_arguments(parser)
    parser.add_argument(
        "--out",
        dest="repro_directory",
        type=Path,
        default=DEFAULT_REPRO_DIRECTORY,
        metavar="DIR",
        help=f"a new directory (default: {DEFAULT_REPRO_DIRECTORY})",
    )


def main(arguments: argparse.Namespace) -> int:
    """Run the command. Return 0 if the generated script reproduces the fault, and 1 if it does not."""
    is_reproduced = write_reproduction(read_options(arguments), arguments.id, arguments.repro_directory)
    return 0 if is_reproduced else 1


def write_reproduction(options: RunOptions, id_substring: str, output_directory: Path) -> bool:
    """Shrink the failure of the case that matches `id_substring`, and write its script and report.

    Return whether the script reproduces the fault.
    """
    if output_directory.exists() and (not output_directory.is_dir() or any(output_directory.iterdir())):
        raise InputError(f"{output_directory} already exists: remove it, or give another --out")
    case = find_case(options, id_substring)
    if isinstance(case, ScenarioCase) or case.mode:
        raise InputError(f"{case.id} is a scenario, which one graph cannot show: attach its replay command")
    target = ReproTarget(options, case)
    backend = target.backend
    with target.config.start_run() as run:
        original = run.run_case(backend.name, case)
        _require_supported_failure(original)
        print(f"{original.verdict}: {original.message}", flush=True)
        failure = Shrinker(run, case, original).find_smallest_failure()
        contracts = run.get_contracts(backend.name, failure.case)
        backend_info = run.describe_backend(backend.name)
    print(f"Smallest: {format_shapes(failure.workload.graph)}", flush=True)

    try:
        output_directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot create {output_directory}: {error.strerror}") from None
    is_standalone = write_script(output_directory, backend, failure, contracts)
    script_path = output_directory / SCRIPT_FILE_NAME
    if original.verdict in DEVICE_RESET_VERDICTS:
        outcome = ScriptOutcome(True, "Not run again: it may hang the device, or reset it.")
    else:
        outcome = _run_script(script_path, backend.script_arguments, failure.result)

    original.replay = target.build_replay_command(original)
    report = format_report(
        backend_info,
        original,
        failure,
        script_output=outcome.output,
        is_standalone=is_standalone,
        takes_build_directory=bool(backend.script_arguments),
    )
    redact_text = create_redactor(report, public_text=f"{original.id} {backend_info.device}")
    report_path = output_directory / "report.md"
    report_path.write_text(redact_text(report), "utf-8")
    print(f"{outcome.output}\nWrote {script_path}, its tensors and {report_path}.")
    if failure.has_model_data:
        print(
            f"These files hold real weights and activations of {original.model}: "
            "check that you may publish them before you attach them to a report."
        )
    if not outcome.is_reproduced:
        print("The script did NOT reproduce the fault: it may be intermittent, or depend on earlier runs.")
    return outcome.is_reproduced


def _require_supported_failure(result: Result) -> None:
    require_failure(result)
    if result.verdict not in SUPPORTED_VERDICTS:
        raise InputError(f"repro covers {', '.join(SUPPORTED_VERDICTS)}, and this case is {result.verdict}")


def _run_script(script_path: Path, argv: Sequence[str], result: Result) -> ScriptOutcome:
    """Run the script, and report whether it fails in the same way as `result`."""
    try:
        process = subprocess.run(
            [sys.executable, "-u", str(script_path), *argv],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=START_TIMEOUT_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        return ScriptOutcome(False, f"The script did not exit within {START_TIMEOUT_SECONDS:g} s.")
    output = process.stdout.decode(errors="replace").strip()
    if result.verdict != "crash":
        return ScriptOutcome(process.returncode == 1 and FAULT_MARKER in output, output)
    # An unrelated exception in the script must not count as the crash, so the messages have to match.
    exception_message = output.rpartition(": ")[2] or FAULT_MARKER
    has_same_exception = process.returncode == 1 and exception_message in result.message
    has_crashed = process.returncode not in PYTHON_EXIT_STATUSES
    output = f"{output}\n(exit status {process.returncode})".strip()
    return ScriptOutcome(has_crashed or has_same_exception, output)
