"""The summary that ends a run in the terminal."""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence

import pytest
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ttsconform.suites.api import RunConfig
from ttsconform.suites.results.baseline import CHANGE_TITLES, list_changes
from ttsconform.suites.results.budgets import list_unused_budgets
from ttsconform.suites.results.coverage import describe_coverage, has_checked_values
from ttsconform.suites.results.formatting import describe_contracts, escape_controls
from ttsconform.suites.results.op_profile import describe_profile
from ttsconform.suites.results.real_time import (
    PIPELINE_STAGES,
    compute_stage_factors,
    select_representative_result,
)
from ttsconform.suites.results.run_status import is_failure, list_run_failures
from ttsconform.suites.results.schema import SKIP_VERDICTS, VERDICTS, BackendInfo, Result, Run
from ttsconform.suites.results.upgrade_report import describe_comparison, format_change
from ttsconform.suites.results.writer import ResultsWriter

MAX_LISTED_CHANGE_COUNT = 5  # of each kind; the dashboard has the rest


def write_terminal_summary(
    terminal: pytest.TerminalReporter, writer: ResultsWriter, run_config: RunConfig, other_failure_count: int
) -> None:
    """Write the table of stages, the unused rules, and why the run is red if it is."""
    run = writer.run
    failures = list_run_failures(run)
    warnings = [f"stale expectation: {line}" for line in run_config.expectations.list_stale_messages(run)]
    warnings += [line for line in list_unused_budgets(run_config.budgets, run) if line not in failures]
    terminal.section("ttsconform")
    for line in format_summary_table(run):
        terminal.line(escape_controls(line))
    if run_config.baseline:
        for line in _format_upgrade_report(run_config.baseline, run):
            terminal.line(escape_controls(line))
    if writer.archived_path:
        terminal.line(f"The previous results are now {writer.archived_path}")
    for line in warnings:
        terminal.line(escape_controls(line), yellow=True)
    for line in failures:
        terminal.line(escape_controls(f"RED: {line}"), red=True)
    if not failures:
        line = "GREEN (speed was not checked)" if run.skips_timing else "GREEN"
        if other_failure_count:
            line = f"The conformance cases passed. Failures in other tests: {other_failure_count}"
        terminal.line(line, green=not other_failure_count)


def _format_upgrade_report(baseline: Run, run: Run) -> Iterator[str]:
    changes = list_changes(baseline, run)
    yield "Against the baseline:"
    yield from describe_comparison(baseline, run, changes)
    for kind, title in CHANGE_TITLES.items():
        kind_changes = [change for change in changes if change.kind == kind]
        for change in kind_changes[:MAX_LISTED_CHANGE_COUNT]:
            yield f"  {title}: {change.before.backend} {change.before.id}: {format_change(change)}"
        if len(kind_changes) > MAX_LISTED_CHANGE_COUNT:
            yield f"  {title}: and {len(kind_changes) - MAX_LISTED_CHANGE_COUNT:,} more"


def format_summary_table(run: Run) -> Iterator[str]:
    """Yield a row for each backend and model, then each backend's verdict counts."""
    if any(not backend.unavailable for backend in run.backends):
        console = Console(width=sys.maxsize, color_system=None)
        with console.capture() as capture:
            console.print(_build_stage_table(run))
        yield from map(str.rstrip, capture.get().splitlines())
        yield "Times are of whole stages at true widths: for one frame, or for the whole prefill."
        yield ""
    for backend in run.backends:
        results = [result for result in run.results if result.backend == backend.name]
        yield _format_verdict_counts(backend, results)
        if not backend.unavailable:
            yield from (f"  checked in {line}" for line in describe_coverage(run.goldens, results))
            yield from (f"  {line}" for line in describe_profile(results))
            if contracts := describe_contracts(results):
                yield f"  contracts: {contracts}"


def _build_stage_table(run: Run) -> Table:
    stages = list(dict.fromkeys([*PIPELINE_STAGES, *(result.stage for result in run.results)]))
    table = Table(box=None, pad_edge=False)
    for heading in ("backend", "model", *stages, "real-time factor"):
        table.add_column(Text(heading))
    for backend in run.backends:
        if backend.unavailable:
            continue
        backend_results = [result for result in run.results if result.backend == backend.name]
        for model in dict.fromkeys(result.model for result in backend_results):
            results = [result for result in backend_results if result.model == model]
            cells = [_format_stage_cell(results, stage) for stage in stages]
            table.add_row(*map(Text, (backend.name, model, *cells, _format_real_time_cell(results))))
    return table


def _format_stage_cell(model_results: Sequence[Result], stage: str) -> str:
    results = [result for result in model_results if result.stage == stage]
    conclusive = [result for result in results if is_failure(result) or result.verdict == "pass"]
    worst: str = min((result.verdict for result in conclusive or results), key=VERDICTS.index, default="-")
    if worst == "pass":
        worst = _qualify_pass(results)
    timed = select_representative_result(results)
    if timed and timed.time_ms:
        return f"{worst} {timed.time_ms / (timed.frame_count or 1):.3g} ms"
    return worst


def _qualify_pass(results: Sequence[Result]) -> str:
    """Return `pass` only for a stage that ran whole, with no case skipped and no known failure."""
    if any(result.expected for result in results):
        return "known"
    if any(result.verdict in SKIP_VERDICTS for result in results):
        return "partial"
    return "pass" if any(not result.op and has_checked_values(result) for result in results) else "ops only"


def _format_real_time_cell(results: Sequence[Result]) -> str:
    factors = compute_stage_factors(results)
    measured = {stage: factor for stage, factor in factors.items() if factor}
    if not measured:
        return "-"
    total = f"{sum(measured.values()):.3g}"
    return total if measured == factors else f"{total} ({', '.join(measured)} only)"


def _format_verdict_counts(backend: BackendInfo, results: Sequence[Result]) -> str:
    counts = Counter(
        f"{result.verdict} (expected)" if result.expected else result.verdict for result in results
    )
    text = ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
    if backend.unavailable:
        return f"{backend.name}: {text}: {backend.unavailable}"
    return f"{backend.name} on {backend.device}: {text}"
