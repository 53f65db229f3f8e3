"""Formats durations and failed results for the terminal."""

from collections import Counter
from collections.abc import Iterable

from ttsconform.suites.results.schema import Result

LABEL_WIDTH = 13


def format_duration(seconds: float) -> str:
    """Format `seconds` in s if it is at least 1, and otherwise in ms."""
    return f"{seconds:,.1f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def escape_controls(text: str) -> str:
    """Escape line breaks and other control characters, so that `text` cannot start a line of a CI log."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def describe_contracts(results: Iterable[Result]) -> str:
    """List the contracts that `results` were held to, with the number of cases for each."""
    counts = Counter(
        contract for result in results if result.contract for contract in result.contract.split("; ")
    )
    return "; ".join(f"{contract} ({count:,})" for contract, count in counts.most_common())


def format_failure(result: Result) -> str:
    """Format a failed `result` as labelled lines, omitting its empty fields."""
    subject = f"{result.op} at {result.node_name}" if result.op else f"the whole stage ({result.node_name})"
    fields = {
        result.verdict: f"{subject}, in the {result.stage} of {result.model}, on {result.backend}",
        "why": result.message,
        "diagnosis": result.diagnosis,
        "shapes": result.shapes,
        "contract": result.contract,
        "known": result.expectation,
    }
    lines = [
        *fields.items(),
        *(("output", line) for line in result.output.splitlines()),
        ("replay", result.replay),
    ]
    return "\n".join(f"{label}:".ljust(LABEL_WIDTH) + escape_controls(text) for label, text in lines if text)
