"""`ttsconform report`: merges results files into one report."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ttsconform.fixtures.errors import InputError
from ttsconform.suites.results.file_names import DASHBOARD_FILE_NAME, RESULTS_FILE_NAME
from ttsconform.suites.results.output_directory import archive_results, claim_output_directory, write_file
from ttsconform.suites.results.reader import read_run, resolve_results_path
from ttsconform.tools.report.merge import create_missing_job, merge_jobs
from ttsconform.tools.report.output_files import write_report_files
from ttsconform.tools.report.overview import Overview, build_overview

MAX_PRINTED_FAILURE_COUNT = 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    parser.add_argument(
        "results", nargs="+", type=Path, metavar="RESULTS", help="a results file, or a directory of them"
    )
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="where to write the report")
    parser.add_argument("--baseline", type=Path, metavar="FILE", help="earlier results; a regression is red")
    parser.add_argument(
        "--require",
        action="extend",
        nargs="+",
        default=[],
        metavar="NAME",
        help="a backend, or a job (its directory or file name), without whose results the report is red",
    )


def main(arguments: argparse.Namespace) -> int:
    """Write the merged results and their report, and return 1 if the report is red."""
    files_by_input = {path: _find_results_files(path, arguments.out) for path in arguments.results}
    input_files = [file for files in files_by_input.values() for file in files]
    if not input_files and not arguments.require:
        raise InputError(f"there is no {RESULTS_FILE_NAME} under {', '.join(map(str, files_by_input))}")
    runs = [replace(read_run(file), job=_get_job_name(file)) for file in input_files]
    if input_files:
        # Beside the directories of jobs that reported, an empty directory is a job that did not.
        empty_directories = [path for path, files in files_by_input.items() if not files]
        runs += [create_missing_job(directory.resolve().name) for directory in empty_directories]
    baseline = read_run(arguments.baseline) if arguments.baseline else None
    overview = build_overview(runs, baseline, arguments.require)

    with claim_output_directory(arguments.out):
        _write_merged_results(overview, arguments.out / RESULTS_FILE_NAME, input_files, arguments.baseline)
        write_report_files(overview, arguments.out)
    _print_overview(overview)
    print(f"Dashboard: {arguments.out / DASHBOARD_FILE_NAME}")
    return 1 if overview.failure_messages else 0


def _find_results_files(path: Path, output_directory: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = sorted({*path.rglob(RESULTS_FILE_NAME), *path.glob("*.json")})
    # What an earlier `report` merged into a subdirectory is no input.
    return [
        file
        for file in files
        if file.parent == path
        or not (_is_same_file(output_directory / RESULTS_FILE_NAME, file) and read_run(file).parts)
    ]


def _get_job_name(file: Path) -> str:
    return file.absolute().parent.resolve().name if file.name == RESULTS_FILE_NAME else file.stem


def _write_merged_results(
    overview: Overview, output_path: Path, input_files: Sequence[Path], baseline_path: Path | None
) -> None:
    """Write the merged run to `output_path`, unless that would overwrite an input."""
    is_input = any(_is_same_file(output_path, file) for file in input_files)
    if is_input and len(input_files) == 1:
        return  # the only input needs no merging
    if is_input or (baseline_path and _is_same_file(output_path, baseline_path)):
        raise InputError(f"{output_path} is one of the inputs and would be overwritten: choose another --out")
    content = msgspec.json.encode(merge_jobs(overview.jobs))
    if not (output_path.is_file() and output_path.read_bytes() == content):
        archive_results(output_path.parent)
        write_file(output_path, content)


def _is_same_file(output_path: Path, input_path: Path) -> bool:
    return output_path.exists() and output_path.samefile(resolve_results_path(input_path))


def _print_overview(overview: Overview) -> None:
    lines = [f"warning: {warning}" for warning in overview.warnings]
    lines += overview.comparison_lines
    lines += overview.failure_messages[:MAX_PRINTED_FAILURE_COUNT]
    lines.append(overview.headline)
    for line in lines:
        # Escaped to one ASCII line, so that a results file cannot control the terminal or the CI log.
        print("report:", line.replace("→", "->").encode("unicode_escape").decode())
