"""Describes a run against its baseline, in the lines that the terminal and every report show."""

from collections import Counter
from collections.abc import Iterator, Sequence

from ttsconform.suites.results.baseline import CHANGE_TITLES, Change, get_comparable_times, pair_results
from ttsconform.suites.results.schema import BackendInfo, Run


def describe_comparison(baseline: Run, run: Run, changes: Sequence[Change]) -> Iterator[str]:
    """Yield a line for each backend of both runs: its versions, its `changes`, and the times compared."""
    previous_backends = {backend.name: backend for backend in baseline.backends}
    timed_counts: Counter[str] = Counter()
    compared_counts: Counter[str] = Counter()
    for before, after, is_same_device in pair_results(baseline, run):
        if after and before.time_ms and after.time_ms:
            timed_counts[after.backend] += 1
            if is_same_device and get_comparable_times(before, after):
                compared_counts[after.backend] += 1
    change_counts = Counter((change.before.backend, change.kind) for change in changes)
    for backend in run.backends:
        name = backend.name
        previous = previous_backends.get(name)
        if previous is None or (previous.unavailable and backend.unavailable):
            continue
        counts = [
            f"{title.lower()}: {change_counts[name, kind]:,}"
            for kind, title in CHANGE_TITLES.items()
            if change_counts[name, kind]
        ]
        times = f"{compared_counts[name]:,} of {timed_counts[name]:,} times could be compared"
        if compared_counts[name] < timed_counts[name]:
            times += " (the rest are from a busy machine, another device or another length)"
        versions = f"{_describe_engine(previous)} → {_describe_engine(backend)}"
        yield f"{name}: {versions}. {', '.join(counts).capitalize() or 'No change found'}. {times}."


def format_change(change: Change) -> str:
    """Format `change` as, for example, "pass → wrong" or "2 ms → 9 ms"."""
    kind, before, after = change
    if after is None:
        return f"{before.verdict} → no result"
    if kind in ("slower", "faster") and (times := get_comparable_times(before, after)):
        length = f" at {times.length:,} {after.unit}" if times.length else ""
        return f"{times.before_ms:.4g} ms → {times.after_ms:.4g} ms{length}"
    if kind in ("less-accurate", "more-accurate") and before.accuracy and after.accuracy:
        return f"RMS error {before.accuracy.rms:.3g} → {after.accuracy.rms:.3g} of its limit"
    if kind in ("more-memory", "less-memory"):
        return f"{before.peak_bytes / 2**20:,.0f} MiB → {after.peak_bytes / 2**20:,.0f} MiB"
    return f"{before.verdict} → {after.verdict}"


def _describe_engine(backend: BackendInfo) -> str:
    return f"{backend.engine} {backend.version}".strip() or "not run"
