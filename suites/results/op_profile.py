"""The time that a recorded program spends in each op, estimated from its node cases."""

from collections import defaultdict
from collections.abc import Sequence

from ttsconform.suites.results.formatting import format_duration
from ttsconform.suites.results.schema import Result

NATIVE_KINDS = ("native", "cpu-reference")
MAX_LISTED_OP_COUNT = 8


def describe_profile(results: Sequence[Result]) -> list[str]:
    """Return the lines on one backend's `results`: its time by op, and the ops that it leaves to the CPU."""
    seconds_by_op: dict[str, float] = defaultdict(float)
    fallback_counts: dict[str, int] = defaultdict(int)
    for result in results:
        if result.op and result.kind in NATIVE_KINDS:
            seconds_by_op[result.op] += (result.time_ms or 0) * result.call_count / 1e3
            if result.verdict == "fallback":
                fallback_counts[result.op] += result.call_count
    lines = []
    if total_seconds := sum(seconds_by_op.values()):
        ranking = sorted(seconds_by_op.items(), key=lambda item: -item[1])[:MAX_LISTED_OP_COUNT]
        shares = ", ".join(f"{op} {seconds / total_seconds:.0%}" for op, seconds in ranking if seconds)
        lines.append(f"time by op, of {format_duration(total_seconds)} for the nodes run alone: {shares}")
    if fallback_counts:
        counts = ", ".join(f"{count:,} {op}" for op, count in fallback_counts.items())
        lines.append(f"nodes that would run on the CPU: {counts}")
    return lines
