"""Writes the results, the report and the exit status, for the commands that run checks outside pytest."""

import argparse
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from ttsconform.suites.results.file_names import DASHBOARD_FILE_NAME
from ttsconform.suites.results.run_status import list_run_failures
from ttsconform.suites.results.schema import BackendInfo, Run
from ttsconform.suites.results.writer import ResultsWriter, create_run
from ttsconform.suites.run_options import DEFAULT_OUTPUT_DIRECTORY
from ttsconform.tools.report import write_report


def add_output_options(parser: argparse.ArgumentParser, default_name: str) -> None:
    """Add `--name` and `--out` to `parser`. `default_name` appears only in the help text."""
    parser.add_argument("--name", help=f"its column in the dashboard (default: {default_name})")
    parser.add_argument(
        "--out",
        type=Path,
        default=DEFAULT_OUTPUT_DIRECTORY,
        metavar="DIR",
        help=f"the directory for the results and the dashboard (default: {DEFAULT_OUTPUT_DIRECTORY})",
    )


def print_escaped(line: str) -> None:
    """Print `line` with all but printable ASCII escaped, so that it cannot control the terminal."""
    print("".join(map(_escape_character, line)), flush=True)


def _escape_character(character: str) -> str:
    if character.isascii() and character.isprintable():
        return character
    return ascii(character)[1:-1]


@contextmanager
def publish_run(output_directory: Path, backend: BackendInfo) -> Iterator[ResultsWriter]:
    """Yield the writer of a new run of `backend`, and write its report on exit.

    After an exception the run is written as unfinished, so that no earlier passing report remains.
    """
    run = create_run()
    run.backends.append(backend)
    writer = ResultsWriter(output_directory, run)
    if writer.archived_path:
        print_escaped(f"The previous results are now {writer.archived_path}")
    try:
        yield writer
        run.finished = True
    finally:
        with closing(writer):
            writer.save_run()
            write_report([run], output_directory)


def print_run_status(run: Run, output_directory: Path) -> int:
    """Print whether `run` passed and the path of its dashboard, and return the exit status."""
    failures = list_run_failures(run)
    for failure in failures:
        print_escaped(f"RED: {failure}")
    if not failures:
        print_escaped("GREEN")
    print_escaped(f"Dashboard: {output_directory / DASHBOARD_FILE_NAME}")
    return 1 if failures else 0
