"""Formats results, numbers and lists for the dashboard and the summary."""

from collections.abc import Iterable

from ttsconform.suites.results.schema import Result, Verdict

VERDICT_PHRASES: dict[Verdict, str] = {
    "crash": "crashes",
    "device-lost": "loses the device",
    "hang": "hangs",
    "wrong": "gives wrong values",
    "would-hang": "would trip the watchdog",
    "leak": "leaks memory",
    "fallback": "runs on another device",
    "slow": "is too slow",
    "noisy": "could not be timed",
    "unsupported": "is unsupported",
    "too-large": "does not fit",
    "not-run": "did not run",
    "pass": "passes",
}


def describe_result(result: Result) -> str:
    """Describe `result` in one clause, such as "conv1d in vocoder crashes"."""
    op = result.op or result.failing_op
    subject = f"{op} in {result.stage}" if op else f"The whole {result.stage}"
    return f"{subject} {VERDICT_PHRASES[result.verdict]}"


def format_count(count: int, noun: str) -> str:
    """Format `count` followed by `noun`, pluralized with "s"."""
    suffix = "" if count == 1 else "s"
    return f"{count:,} {noun}{suffix}"


def format_number(value: float) -> str:
    """Format `value` as an integer if it is at least 100, and otherwise with 3 significant digits."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def join_unique(texts: Iterable[str]) -> str:
    """Join the distinct, non-empty `texts` with commas, in order."""
    return ", ".join(dict.fromkeys(filter(None, texts)))
