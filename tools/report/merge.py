"""Merges the runs of several jobs into one run, and splits a merged run into its jobs."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import msgspec
from msgspec.structs import replace

from ttsconform.fixtures.errors import InputError
from ttsconform.suites.results.run_status import group_by_backend, list_run_failures
from ttsconform.suites.results.schema import BackendInfo, Run
from ttsconform.tools.report.formatting import join_unique

# Stored in merged files, where it identifies a missing job: do not reword it.
MISSING_JOB_MESSAGE = "It sent no results."


def create_missing_job(name: str) -> Run:
    """Create the placeholder run for a job or a backend `name` that sent no results."""
    backend = BackendInfo(name=name, required=True, unavailable=MISSING_JOB_MESSAGE)
    return Run(job=name, results=[], backends=[backend])


def is_missing_job(run: Run) -> bool:
    """Return whether `run` is a placeholder from `create_missing_job`."""
    return any(backend.unavailable == MISSING_JOB_MESSAGE for backend in run.backends)


def find_active_backends(run: Run) -> set[str]:
    """Return the names of the backends that started at least one case of `run`."""
    completed = {result.backend for result in run.results if result.verdict != "not-run"}
    return completed | {backend_name for backend_name, _ in run.running}


def split_jobs(runs: Iterable[Run]) -> list[Run]:
    """Return the distinct original runs in `runs`, each with a `BackendInfo` for every backend it names."""
    jobs: dict[bytes, Run] = {}
    for run in runs:
        parts = _restore_parts(run) if run.parts else [_complete_backend_list(run)]
        for part in parts:
            jobs.setdefault(hashlib.sha256(msgspec.json.encode(part)).digest(), part)
    return list(jobs.values())


def assign_labels(jobs: Sequence[Run]) -> list[dict[str, str]]:
    """For each job, map its backends' names to labels that are unique: `vulkan`, or `vulkan [amd]`."""
    active_names_by_job = [find_active_backends(run) for run in jobs]
    listed_counts = Counter(backend.name for run in jobs for backend in run.backends)
    active_counts = Counter(name for names in active_names_by_job for name in names)
    used_labels: set[str] = set()
    labels_by_job = []
    for run, active_names in zip(jobs, active_names_by_job, strict=True):
        labels = {}
        for backend in run.backends:
            name = backend.name
            is_unambiguous = listed_counts[name] == 1 or (active_counts[name] == 1 and name in active_names)
            base_label = name if is_unambiguous else f"{name} [{run.job or backend.device or run.system}]"
            labels[name] = _make_label_unique(base_label, used_labels)
            used_labels.add(labels[name])
        labels_by_job.append(labels)
    return labels_by_job


def _make_label_unique(base_label: str, used_labels: set[str]) -> str:
    label = base_label
    suffix = 1
    while label in used_labels:
        suffix += 1
        label = f"{base_label} {suffix}"
    return label


def select_backends(run: Run, new_names: Mapping[str, str]) -> Run:
    """Return `run` restricted to the backends that are keys of `new_names`, renamed to its values."""
    return replace(
        run,
        results=[
            replace(result, backend=new_names[result.backend])
            for result in run.results
            if result.backend in new_names
        ],
        backends=[
            replace(backend, name=new_names[backend.name])
            for backend in run.backends
            if backend.name in new_names
        ],
        running=[(new_names[name], case_id) for name, case_id in run.running if name in new_names],
    )


def list_job_failures(jobs: Sequence[Run]) -> list[str]:
    """Return the failure messages of each job. Each is evaluated alone, so that an empty job always fails."""
    messages = []
    for run in jobs:
        if is_missing_job(run):
            messages.append(f"{run.job}: {MISSING_JOB_MESSAGE}")
        else:
            prefix = f"{run.job}: " if run.job and len(jobs) > 1 else ""
            messages += [prefix + message for message in list_run_failures(run)]
    return messages


def merge_jobs(jobs: Sequence[Run]) -> Run:
    """Merge `jobs`, as `split_jobs` returns them, into one run that fails if any of them does."""
    labelled = [select_backends(run, labels) for run, labels in zip(jobs, assign_labels(jobs), strict=True)]
    goldens = {
        (golden.model, golden.weights, golden.fingerprint): golden for run in jobs for golden in run.goldens
    }
    return Run(
        version=join_unique(run.version for run in jobs),
        started=min((run.started for run in jobs if run.started), default=""),
        system=join_unique(run.system for run in jobs),
        tier=join_unique(run.tier for run in jobs),
        goldens=list(goldens.values()),
        results=[result for run in labelled for result in run.results],
        backends=[backend for run in labelled for backend in run.backends],
        running=[entry for run in labelled for entry in run.running],
        finished=all(run.finished for run in jobs),
        problems=list_job_failures(jobs),
        parts=[replace(run, results=[]) for run in jobs],
    )


def _complete_backend_list(run: Run) -> Run:
    """Add a `BackendInfo` for each backend that only `run.results` or `run.running` names."""
    backends = {backend.name: backend for backend in run.backends}
    for name in [*(result.backend for result in run.results), *(name for name, _ in run.running)]:
        if name not in backends:
            backends[name] = BackendInfo(name=name)
    if not backends:  # a job that was killed before it described a backend still gets a card
        name = run.job or "run"
        backends[name] = BackendInfo(name=name)
    return replace(run, backends=list(backends.values()))


def _restore_parts(merged: Run) -> list[Run]:
    """Return `merged.parts` with their results. `merged.backends` is in the order of the parts' backends."""
    labelled_backends = iter(merged.backends)
    results_by_label = group_by_backend(merged.results)
    jobs = []
    for part in merged.parts:
        original_names = {
            labelled.name: original.name
            for original, labelled in zip(part.backends, labelled_backends, strict=False)
        }
        results = [
            replace(result, backend=name)
            for label, name in original_names.items()
            for result in results_by_label.get(label, ())
        ]
        jobs.append(_complete_backend_list(replace(part, results=results)))
    if sum(len(run.results) for run in jobs) != len(merged.results):
        raise InputError("a merged results file holds cases of no job: merge the jobs' own files again")
    return jobs
