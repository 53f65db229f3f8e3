"""Compares a run with a saved baseline run."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from ttsconform.suites.results.run_status import is_conclusive, is_failure
from ttsconform.suites.results.schema import FAILING_VERDICTS, VERDICTS, Result, Run

# A figure has changed only if it exceeds both the factor and its minimum difference: two runs of one
# build on an idle machine differ by less.
MIN_CHANGE_FACTOR = 2.0
MIN_TIME_CHANGE_MS = 2.0
MIN_RMS_ERROR_CHANGE = 0.01  # of its limit
MIN_MEMORY_CHANGE_BYTES = 2**28

type ChangeKind = Literal[
    "broke",
    "missing",
    "slower",
    "more-memory",
    "less-accurate",
    "still-failing",
    "improved",
    "fixed",
    "faster",
    "less-memory",
    "more-accurate",
]
# In the order in which reports list them.
CHANGE_TITLES: dict[ChangeKind, str] = {
    "broke": "Broke",
    "missing": "No longer tested",
    "slower": "Slower",
    "more-memory": "More peak memory",
    "less-accurate": "Less accurate",
    "still-failing": "Still failing",
    "improved": "Improved but still failing",
    "fixed": "Fixed",
    "faster": "Faster",
    "less-memory": "Less peak memory",
    "more-accurate": "More accurate",
}


class Change(NamedTuple):
    """A difference in one case, or a failure that remains. `after` is None if the new run lacks the case."""

    kind: ChangeKind
    before: Result
    after: Result | None


class ResultPair(NamedTuple):
    """One case in both runs. `after` is None if the new run lacks it."""

    before: Result
    after: Result | None
    is_same_device: bool


class TimePair(NamedTuple):
    """The times of one case in both runs, at `length` (0 for a case with one length)."""

    before_ms: float
    after_ms: float
    length: int


def pair_results(baseline: Run, run: Run) -> Iterator[ResultPair]:
    """Yield a pair for each result of `baseline` on a backend that `run` also tested."""
    devices = {backend.name: backend.device for backend in run.backends}
    same_device_backends = {
        backend.name for backend in baseline.backends if devices.get(backend.name) == backend.device
    }
    current_results = _index_results(run)
    current_backends = {result.backend for result in run.results}
    for before in baseline.results:
        if before.backend in current_backends:
            after = current_results.get((before.backend, before.id))
            yield ResultPair(before, after, before.backend in same_device_backends)


def list_changes(baseline: Run, run: Run) -> list[Change]:
    """Return the changes on the backends of both runs, in the order of `CHANGE_TITLES`."""
    changes = [
        Change(kind, pair.before, pair.after)
        for pair in pair_results(baseline, run)
        for kind in _classify_pair(pair)
        if kind
    ]
    return sort_changes(changes)


def sort_changes(changes: list[Change]) -> list[Change]:
    """Return `changes` in the order of `CHANGE_TITLES`."""
    kinds = list(CHANGE_TITLES)
    return sorted(changes, key=lambda change: kinds.index(change.kind))


def list_regressions(baseline: Run, run: Run) -> list[str]:
    """Return a message for each change that fails `run`. A case that `run` did not select is ignored."""
    if _index_results(baseline).keys().isdisjoint(_index_results(run)):
        return ["the baseline shares no case and backend with this run"]
    messages = list_lost_backends(baseline, run)
    for kind, before, after in list_changes(baseline, run):
        if after is None:
            continue
        if kind == "broke" and not after.expected:
            messages.append(f"{after.backend} {after.id}: was {before.verdict}, is {after.verdict}")
        elif kind == "slower" and not is_failure(after) and (times := get_comparable_times(before, after)):
            messages.append(
                f"{after.backend} {after.id}: took {times.before_ms:.3g} ms, takes {times.after_ms:.3g} ms"
            )
    return messages


def list_lost_backends(baseline: Run, run: Run) -> list[str]:
    """Return a message for each backend that ran in `baseline`, and that this machine no longer offers.

    A run that selected only other engines is not charged with it.
    """
    if not run.offered_backends:
        return []
    has_selected_all = set(run.offered_backends) <= {backend.name for backend in run.backends}
    engines = {backend.engine for backend in run.backends}
    tested_names = {result.backend for result in baseline.results if is_conclusive(result)}
    return [
        f"{backend.name} ran in the baseline, and is no longer offered"
        for backend in baseline.backends
        if backend.name in tested_names
        and backend.name not in run.offered_backends
        and (has_selected_all or backend.engine in engines)
    ]


def get_comparable_times(before: Result, after: Result) -> TimePair | None:
    """Return the times at the greatest length that both measured, unless either machine was busy."""
    if before.busy or after.busy:
        return None
    before_times = _get_times_by_length(before)
    after_times = _get_times_by_length(after)
    length = max(before_times.keys() & after_times.keys(), default=-1)
    before_ms = before_times.get(length)
    after_ms = after_times.get(length)
    return TimePair(before_ms, after_ms, length) if before_ms and after_ms else None


def _index_results(run: Run) -> dict[tuple[str, str], Result]:
    return {(result.backend, result.id): result for result in run.results}


def _classify_pair(pair: ResultPair) -> Iterator[ChangeKind | None]:
    before, after, is_same_device = pair
    if after is None:
        yield "missing" if is_conclusive(before) else None
        return
    yield _classify_verdict_change(before, after)
    is_same_verdict = before.verdict == after.verdict
    if is_same_verdict and is_same_device and (times := get_comparable_times(before, after)):
        yield _classify_figures(times.before_ms, times.after_ms, MIN_TIME_CHANGE_MS, ("slower", "faster"))
    if before.accuracy and after.accuracy and "wrong" not in (before.verdict, after.verdict):
        yield _classify_figures(
            before.accuracy.rms, after.accuracy.rms, MIN_RMS_ERROR_CHANGE, ("less-accurate", "more-accurate")
        )
    if before.peak_bytes and after.peak_bytes and before.shapes == after.shapes:
        yield _classify_figures(
            before.peak_bytes, after.peak_bytes, MIN_MEMORY_CHANGE_BYTES, ("more-memory", "less-memory")
        )


def _classify_verdict_change(before: Result, after: Result) -> ChangeKind | None:
    has_failed_before = before.verdict in FAILING_VERDICTS
    if after.verdict in FAILING_VERDICTS:
        if after.verdict == before.verdict:
            return "still-failing"
        # Only a latency failure is milder than the others: wrong values in place of a crash are not.
        is_milder = after.verdict == "slow" or (after.verdict == "would-hang" and before.verdict == "hang")
        return "improved" if has_failed_before and is_milder else "broke"
    if before.verdict == "pass" and after.verdict not in ("pass", "noisy"):
        return "broke"
    if has_failed_before and after.verdict == "pass":
        return "fixed"
    # `noisy` values are right, which settles any failure but one of speed.
    if after.verdict == "noisy" and before.verdict in VERDICTS[: VERDICTS.index("would-hang")]:
        return "fixed"
    return None


def _classify_figures(
    before: float, after: float, min_difference: float, kinds: tuple[ChangeKind, ChangeKind]
) -> ChangeKind | None:
    """Return the first of `kinds` if the figure rose markedly, and the second if it fell."""
    if abs(after - before) <= min_difference:
        return None
    if after > MIN_CHANGE_FACTOR * before:
        return kinds[0]
    return kinds[1] if before > MIN_CHANGE_FACTOR * after else None


def _get_times_by_length(result: Result) -> dict[int, float | None]:
    """Return the measured times in ms. A case without sweep points has its one time at length 0."""
    times = {point.length: point.time_ms for point in result.sweep_points if point.state == "measured"}
    return times or {0: result.time_ms}
