"""Pairs the backends of a report with those of its baseline. Either may be a merge of several jobs."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

from ttsconform.suites.results.schema import BackendInfo, Run
from ttsconform.tools.report.merge import assign_labels, find_active_backends, select_backends, split_jobs


class BaselinePairing(NamedTuple):
    """The result of `pair_with_baseline`."""

    baselines: list[Run]  # for each job, the baseline's results on the backends that pair with its own
    unpaired_labels: list[str]  # the baseline's backends that pair with none


class _JobBackend(NamedTuple):
    job_index: int
    backend: BackendInfo
    has_run: bool


class _Candidate(NamedTuple):
    """A possible pair. The best sorts first."""

    has_not_run: bool
    is_other_device: bool
    is_other_job: bool
    job_index: int
    baseline_index: int
    backend_name: str


def pair_with_baseline(jobs: Sequence[Run], baseline: Run) -> BaselinePairing:
    """Pair each backend of `jobs` with at most one backend of the same name in `baseline`.

    Prefers a backend on the same device, and then one from the same job.
    """
    baseline_jobs = split_jobs([baseline])
    unpaired = {
        (entry.job_index, entry.backend.name): entry.backend
        for entry in _list_job_backends(baseline_jobs)
        if entry.has_run
    }
    baselines = [Run(results=[]) for _ in jobs]
    for candidate in sorted(_generate_candidates(jobs, baseline_jobs)):
        name = candidate.backend_name
        key = (candidate.baseline_index, name)
        job_baseline = baselines[candidate.job_index]
        if key in unpaired and all(backend.name != name for backend in job_baseline.backends):
            job_baseline.backends.append(unpaired.pop(key))
            job_baseline.results += select_backends(
                baseline_jobs[candidate.baseline_index], {name: name}
            ).results
    baseline_labels = assign_labels(baseline_jobs)
    return BaselinePairing(baselines, [baseline_labels[index][name] for index, name in unpaired])


def _generate_candidates(jobs: Sequence[Run], baseline_jobs: Sequence[Run]) -> Iterator[_Candidate]:
    is_single_job = len(jobs) == len(baseline_jobs) == 1
    for current, previous in product(_list_job_backends(jobs), _list_job_backends(baseline_jobs)):
        if not previous.has_run or current.backend.name != previous.backend.name:
            continue
        is_same_job = is_single_job or jobs[current.job_index].job == baseline_jobs[previous.job_index].job
        # A backend that one machine lacks is no regression from another machine's results.
        if current.has_run or is_same_job:
            yield _Candidate(
                has_not_run=not current.has_run,
                is_other_device=current.backend.device != previous.backend.device,
                is_other_job=not is_same_job,
                job_index=current.job_index,
                baseline_index=previous.job_index,
                backend_name=current.backend.name,
            )


def _list_job_backends(jobs: Sequence[Run]) -> list[_JobBackend]:
    entries = []
    for index, run in enumerate(jobs):
        active_names = find_active_backends(run)
        entries += [_JobBackend(index, backend, backend.name in active_names) for backend in run.backends]
    return entries
