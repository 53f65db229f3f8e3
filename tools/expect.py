"""`ttsconform expect`: updates an expectations file from a run, keeping its reasons and comments."""

import argparse
import glob
import re
import tomllib
from collections.abc import Sequence, Set
from pathlib import Path

import tomlkit

from ttsconform.fixtures.errors import InputError
from ttsconform.suites.results.expectations import (
    Expectation,
    ExpectationIndex,
    get_engine_versions,
    read_expectations,
)
from ttsconform.suites.results.file_names import RESULTS_FILE_NAME
from ttsconform.suites.results.output_directory import write_file
from ttsconform.suites.results.reader import read_run
from ttsconform.suites.results.run_status import forbids_skips
from ttsconform.suites.results.schema import FAILING_VERDICTS, SKIP_VERDICTS, Result, Run
from ttsconform.tools.report.merge import split_jobs

TABLE_HEADER = re.compile(r"""(?m)^(?=[ \t]*\[\[[ \t]*["']?expect["']?[ \t]*\]\])""")
TRAILING_COMMENTS = re.compile(r"(?m)(?:^[ \t]*(?:#.*)?\n)*\Z")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    parser.add_argument("results", type=Path, help=f"a {RESULTS_FILE_NAME}, or its directory")
    parser.add_argument(
        "--file", type=Path, default=Path("expectations.toml"), help="default: expectations.toml"
    )


def main(arguments: argparse.Namespace) -> int:
    """Add the run's unlisted failures to the file, and remove the entries that the run disproved."""
    jobs = split_jobs([read_run(arguments.results)])  # restores the backends' own names in a merged file
    path = arguments.file
    index = ExpectationIndex(read_expectations(path) if path.exists() else [])
    verdicts = index.collect_verdicts(jobs)
    # A pattern may also match cases that the run did not select, so no run disproves it.
    fixed = {entry for entry in index.expectations if entry.is_literal and verdicts[entry] == {"pass"}}
    new_failures = {
        (result.backend, result.id, result.verdict): result
        for job in jobs
        for result in _list_unexpected_results(job, index)
    }
    text = path.read_text("utf-8-sig") if path.exists() else ""
    blocks = [_remove_entries(text, index.expectations, fixed).rstrip("\n")]
    blocks += map(_format_entry, new_failures.values())
    new_text = "\n\n".join(filter(None, blocks)) + "\n"
    kept_count = sum(entry not in fixed for entry in index.expectations)
    if _count_entries(new_text) != kept_count + len(new_failures):
        raise InputError(f"cannot update {path}: write each entry as an [[expect]] table")
    write_file(path, new_text.encode())
    print(f"{path}: {len(new_failures)} added, {len(fixed)} removed because they now pass")
    return 0


def _list_unexpected_results(job: Run, index: ExpectationIndex) -> list[Result]:
    """Return the unlisted failures, `unsupported` cases, and other skips of required backends."""
    strict_names = {backend.name for backend in job.backends if forbids_skips(backend)}
    versions = get_engine_versions(job)
    results = []
    for result in job.results:
        is_forbidden_skip = result.verdict in SKIP_VERDICTS and result.backend in strict_names
        if is_forbidden_skip or result.verdict in (*FAILING_VERDICTS, "unsupported"):
            entries = index.find_matches(result, versions[result.backend])
            if not any(entry.matches_verdict(result) for entry in entries):
                results.append(result)
    return results


def _remove_entries(text: str, entries: Sequence[Expectation], removed: Set[Expectation]) -> str:
    """Cut the tables of `removed` out of `text`. The comments between tables stay."""
    preamble, *tables = TABLE_HEADER.split(f"{text}\n")
    if len(tables) != len(entries):
        return text
    pieces = [preamble]
    for table, entry in zip(tables, entries, strict=True):
        comments = TRAILING_COMMENTS.search(table)
        assert comments
        pieces.append(comments[0].lstrip("\n") if entry in removed else table)
    return "".join(pieces)


def _format_entry(result: Result) -> str:
    fields = {
        "backend": glob.escape(result.backend),
        "case": glob.escape(result.id),
        "verdict": result.verdict,
        "reason": result.message or result.verdict,
    }
    return f"[[expect]]\n{tomlkit.dumps(fields)}".rstrip("\n")


def _count_entries(text: str) -> int | None:
    try:
        return len(tomllib.loads(text).get("expect", ()))
    except tomllib.TOMLDecodeError:
        return None
