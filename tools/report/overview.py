"""The content of a report, computed once for the dashboard, the JUnit file and the summary."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, get_args

from msgspec.structs import replace

from ttsconform.suites.results.baseline import (
    Change,
    list_changes,
    list_lost_backends,
    list_regressions,
    sort_changes,
)
from ttsconform.suites.results.privacy import redact_run
from ttsconform.suites.results.run_status import is_conclusive
from ttsconform.suites.results.schema import Run
from ttsconform.suites.results.upgrade_report import describe_comparison
from ttsconform.tools.report.baseline_pairing import pair_with_baseline
from ttsconform.tools.report.cards import BackendCard, CardState, build_cards
from ttsconform.tools.report.formatting import format_count, join_unique
from ttsconform.tools.report.merge import (
    assign_labels,
    create_missing_job,
    find_active_backends,
    is_missing_job,
    list_job_failures,
    select_backends,
    split_jobs,
)

SHORT_FINGERPRINT_LENGTH = 12


@dataclass(frozen=True)
class Overview:
    """Everything that a report shows."""

    jobs: list[Run]
    cards: list[BackendCard]  # most severe first
    absent_cards: list[BackendCard]  # backends that are unavailable and not required
    failure_messages: list[str]  # why the report is red; empty if it is green
    warnings: list[str]
    changes: list[Change] | None  # None without a baseline
    comparison_lines: list[str]  # for each backend that the baseline also has

    @cached_property
    def active_cards(self) -> list[BackendCard]:
        """The cards of the backends that started a case. Each is a column of the matrix."""
        return [card for card in self.cards if card.has_run]

    @property
    def headline(self) -> str:
        """The report's status, such as "Red: 1 of 2 backends passed"."""
        status = "Red" if self.failure_messages else "Green"
        if not self.cards:
            return f"{status}: no backend ran"
        passed_count = sum(card.category in ("pass", "known") for card in self.cards)
        return f"{status}: {passed_count} of {format_count(len(self.cards), 'backend')} passed"


class _BaselineComparison(NamedTuple):
    jobs: list[Run]  # with their regressions added to `problems`
    changes: list[Change]
    lines: list[str]
    warnings: list[str]  # about the backends that could not be compared


def build_overview(
    runs: Sequence[Run], baseline: Run | None = None, required_names: Iterable[str] = ()
) -> Overview:
    """Build the overview of `runs`, which may be merged.

    Each of `required_names` is a backend that must have a conclusive result, or a job that must be present.
    """
    jobs = _apply_requirements([redact_run(job) for job in split_jobs(runs)], required_names)
    warnings = _list_golden_warnings(jobs, baseline)
    changes = None
    comparison_lines = []
    if baseline:
        comparison = _compare_with_baseline(jobs, baseline)
        jobs = comparison.jobs
        changes = comparison.changes
        comparison_lines = comparison.lines
        warnings += comparison.warnings
    cards = [
        card
        for run, labels in zip(jobs, assign_labels(jobs), strict=True)
        for card in build_cards(run, labels)
    ]
    cards.sort(key=lambda card: (get_args(CardState).index(card.state), card.name))
    return Overview(
        jobs=jobs,
        cards=[card for card in cards if not card.is_absent],
        absent_cards=[card for card in cards if card.is_absent],
        failure_messages=list_job_failures(jobs) if jobs else ["there are no results"],
        warnings=warnings,
        changes=changes,
        comparison_lines=comparison_lines,
    )


def _apply_requirements(jobs: Sequence[Run], required_names: Iterable[str]) -> list[Run]:
    """Mark named backends without a conclusive result as required, and add placeholders for unknown names.

    The name of an earlier placeholder stays required, and the placeholder is dropped once that job reports.
    """
    reported_jobs = [run for run in jobs if not is_missing_job(run)]
    all_required_names = [*(run.job for run in jobs if is_missing_job(run)), *required_names]
    tested_names = {
        result.backend for run in reported_jobs for result in run.results if is_conclusive(result)
    }
    untested_names = [name for name in dict.fromkeys(all_required_names) if name not in tested_names]
    known_names = {run.job for run in reported_jobs}
    known_names |= {backend.name for run in reported_jobs for backend in run.backends}
    return [
        *(_mark_required(run, untested_names) for run in reported_jobs),
        *(create_missing_job(name) for name in untested_names if name not in known_names),
    ]


def _mark_required(run: Run, backend_names: Sequence[str]) -> Run:
    backends = [
        replace(backend, required=backend.required or backend.name in backend_names)
        for backend in run.backends
    ]
    return replace(run, backends=backends)


def _compare_with_baseline(jobs: Sequence[Run], baseline: Run) -> _BaselineComparison:
    pairing = pair_with_baseline(jobs, baseline)
    baseline_jobs = {job.job: job for job in split_jobs([baseline])}
    has_any_pair = any(job_baseline.results for job_baseline in pairing.baselines)
    compared_jobs = []
    changes = []
    lines: list[str] = []
    new_labels = []
    for run, job_baseline, labels in zip(jobs, pairing.baselines, assign_labels(jobs), strict=True):
        # A new job cannot regress, but a baseline that pairs with no job at all is the wrong file.
        regressions = list_regressions(job_baseline, run) if job_baseline.results or not has_any_pair else []
        regressions += list_lost_backends(_find_baseline_of_job(run, jobs, baseline_jobs), run)
        compared_jobs.append(replace(run, problems=list(dict.fromkeys([*run.problems, *regressions]))))
        labelled_baseline = select_backends(job_baseline, labels)
        labelled_run = select_backends(run, labels)
        job_changes = list_changes(labelled_baseline, labelled_run)
        changes += job_changes
        lines += describe_comparison(labelled_baseline, labelled_run, job_changes)
        paired_names = {backend.name for backend in job_baseline.backends}
        new_labels += [labels[name] for name in find_active_backends(run) - paired_names]
    unpaired_by_reason = {
        "In the baseline, but not in these results": pairing.unpaired_labels,
        "Not in the baseline": sorted(new_labels),
    }
    warnings = [
        f"{reason}, so not compared: {join_unique(unpaired)}."
        for reason, unpaired in unpaired_by_reason.items()
        if unpaired
    ]
    return _BaselineComparison(compared_jobs, sort_changes(changes), lines, warnings)


def _find_baseline_of_job(run: Run, jobs: Sequence[Run], baseline_jobs: dict[str, Run]) -> Run:
    if len(jobs) == len(baseline_jobs) == 1:
        return next(iter(baseline_jobs.values()))
    return baseline_jobs.get(run.job, Run(results=[]))


def _list_golden_warnings(jobs: Sequence[Run], baseline: Run | None) -> list[str]:
    """Return a warning for each model whose golden fingerprints differ between the runs."""
    named_runs = [(run.job or run.system, run) for run in jobs]
    if baseline:
        named_runs.append(("the baseline", baseline))
    variants_by_model: dict[str, dict[frozenset[str], list[str]]] = defaultdict(lambda: defaultdict(list))
    for run_name, run in named_runs:
        for model in dict.fromkeys(golden.model for golden in run.goldens):
            fingerprints = frozenset(golden.fingerprint for golden in run.goldens if golden.model == model)
            variants_by_model[model][fingerprints].append(run_name)
    warnings = []
    for model, variants in variants_by_model.items():
        if len(variants) > 1:
            details = "; ".join(_describe_golden_variant(*variant) for variant in variants.items())
            warnings.append(f"Different goldens of {model}, so one case may differ between them: {details}.")
    return warnings


def _describe_golden_variant(fingerprints: Iterable[str], run_names: Iterable[str]) -> str:
    prefixes = sorted(fingerprint[:SHORT_FINGERPRINT_LENGTH] for fingerprint in fingerprints)
    return f"{join_unique(prefixes)} in {join_unique(run_names)}"
