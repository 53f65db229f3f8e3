"""`ttsconform run`: starts the conformance tests' pytest session from any directory."""

import argparse
import os
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from importlib.util import find_spec
from io import StringIO
from pathlib import Path
from typing import Any

from ttsconform import suites
from ttsconform.fixtures.errors import InputError
from ttsconform.suites.plugin.options import add_options, format_options, read_options
from ttsconform.suites.run_options import DEFAULT_OUTPUT_DIRECTORY, RunOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options of a run, and those that are passed on to pytest."""
    add_options(parser.add_argument)
    parser.add_argument("-k", metavar="EXPR", help="only the cases whose id matches, as in pytest")
    parser.add_argument("-n", type=int, metavar="N", help="test N backends at once (needs pytest-xdist)")
    parser.add_argument("--list", action="store_true", help="print each selected backend and case; run none")
    parser.add_argument("-v", action="count", help="name each case as it runs")


def main(arguments: argparse.Namespace) -> int:
    """Run the command."""
    return run_session(read_options(arguments), arguments)


def run_session(options: RunOptions, arguments: argparse.Namespace) -> int:
    """Run pytest with `options` and with the -k, -n, -v and --list in `arguments`; return our exit status."""
    import pytest

    if arguments.n is not None and not find_spec("xdist"):
        raise InputError("-n needs pytest-xdist: pip install pytest-xdist")
    # The user's own pytest plugins and settings must not affect a verdict.
    os.environ.update(PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", PYTEST_ADDOPTS="")
    suite_directory = Path(suites.__file__).parent
    output_directory = options.output_directory or DEFAULT_OUTPUT_DIRECTORY
    pytest_argv = [
        str(suite_directory / "test_conformance.py"),
        "-c",
        str(suite_directory / "run.ini"),
        "--noconftest",
        *format_options(replace(options, output_directory=output_directory)),
    ]
    if arguments.n is not None:
        pytest_argv += ["-p", "xdist.plugin", f"-n{arguments.n}"]
    if arguments.k:
        pytest_argv += ["-k", arguments.k]
    if arguments.v:
        pytest_argv.append("-v" + "v" * arguments.v)  # one more, to cancel the -q of run.ini
    if options.project_directory:
        sys.path.append(str(options.project_directory))
    status = _list_cases(pytest_argv) if arguments.list else pytest.main(pytest_argv)
    exit_statuses: dict[int, int] = {pytest.ExitCode.USAGE_ERROR: 2, pytest.ExitCode.INTERNAL_ERROR: 1}
    return exit_statuses.get(status, int(status))


def _list_cases(pytest_argv: list[str]) -> int:
    import pytest

    lines = []

    class CaseLister:
        def pytest_collection_finish(self, session: Any) -> None:
            for item in session.items:
                backend, case = item.callspec.params.values()
                lines.append(f"{backend.name} {case.id}\n")

    with redirect_stdout(StringIO()):
        status = pytest.main([*pytest_argv, "--collect-only"], plugins=[CaseLister()])
    sys.stdout.writelines(lines)
    return pytest.ExitCode.TESTS_FAILED if status == pytest.ExitCode.NO_TESTS_COLLECTED else status
