"""The only definition of a failed case and of a failed run. The exit status and every report use it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from ttsconform.suites.results.schema import FAILING_VERDICTS, SKIP_VERDICTS, BackendInfo, Result, Run


def forbids_skips(backend: BackendInfo) -> bool:
    """Whether a skipped case of `backend` is a failure. An absent one fails once, and not for each case."""
    return backend.required and not backend.unavailable


def is_failure(result: Result, is_required: bool = False) -> bool:
    """Return whether `result` fails the run: its verdict is failing, and no expectation lists it.

    `is_required` is `forbids_skips` of the result's backend, and makes a skip a failure too.
    """
    if result.expected:
        return False
    return result.verdict in FAILING_VERDICTS or (is_required and result.verdict in SKIP_VERDICTS)


def is_conclusive(result: Result) -> bool:
    """Return whether the case passed or failed, as opposed to being skipped or `noisy`."""
    return result.verdict == "pass" or result.verdict in FAILING_VERDICTS


def group_by_backend(results: Iterable[Result]) -> dict[str, list[Result]]:
    """Return `results` by backend name, in order of first appearance."""
    groups: dict[str, list[Result]] = defaultdict(list)
    for result in results:
        groups[result.backend].append(result)
    return dict(groups)


def list_run_failures(run: Run) -> list[str]:
    """Return one message for each reason that `run` fails. The list is empty if it passes."""
    failures = list(run.problems)
    if not run.finished:
        running = "".join(f"; {backend} was running {case_id}" for backend, case_id in run.running)
        failures.append(f"the run did not finish{running}")
    if not any(map(is_conclusive, run.results)):
        failures.append("no case passed or failed, so nothing was tested")
    results_by_backend = group_by_backend(run.results)
    backends = {name: BackendInfo(name=name) for name in results_by_backend}
    backends |= {backend.name: backend for backend in run.backends}
    for name, backend in backends.items():
        results = results_by_backend.get(name, [])
        failures += _list_case_failures(backend, results)
        failures += _list_calibration_failures(backend, results)
        if backend.required:
            failures += _list_requirement_failures(backend, results)
    return list(dict.fromkeys(failures))


def _list_case_failures(backend: BackendInfo, results: Sequence[Result]) -> list[str]:
    failed = [result for result in results if is_failure(result, forbids_skips(backend))]
    if not failed:
        return []
    counts = Counter(result.verdict for result in failed)
    message = f"{backend.name}: " + ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
    if first_skip := next((result for result in failed if result.verdict in SKIP_VERDICTS), None):
        message += f". A required backend may skip no case; the first skip: {first_skip.message}"
    return [message]


def _list_calibration_failures(backend: BackendInfo, results: Sequence[Result]) -> list[str]:
    """Report each failure during calibration, unless a case of that op has the same, expected, verdict."""
    known_failures = {(result.op, result.verdict) for result in results if result.expected}
    return [
        f"{backend.name}: {failure.verdict} in {failure.op} during calibration: {failure.message}"
        for failure in backend.calibration_failures
        if (failure.op, failure.verdict) not in known_failures
    ]


def _list_requirement_failures(backend: BackendInfo, results: Sequence[Result]) -> list[str]:
    """Return why `results` are too inconclusive for a required `backend`, if they are."""
    conclusive_results = [result for result in results if is_conclusive(result)]
    if not conclusive_results:
        return [f"{backend.name} is required and ran nothing. {backend.unavailable}".strip()]
    if all(result.expected for result in conclusive_results):
        return [f"{backend.name} is required, and no case passed. {backend.unavailable}".strip()]
    has_noisy_time = any(result.verdict == "noisy" and result.has_true_widths for result in results)
    if has_noisy_time and not any(result.has_true_widths for result in conclusive_results):
        return [f"{backend.name} is required, and the machine was too busy to judge any of its times"]
    return []
