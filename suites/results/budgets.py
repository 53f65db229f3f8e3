"""Latency budgets: time limits that the user sets for some cases."""

import math
from collections.abc import Sequence
from pathlib import Path

from ttsconform.suites.results.rules import Rule, read_rules
from ttsconform.suites.results.schema import Run


class Budget(Rule, frozen=True, kw_only=True):
    """One `[[budget]]` table of a budgets file."""

    ms: float  # per run, or per frame of a stage that produces frames

    def __post_init__(self) -> None:
        if not 0 < self.ms < math.inf:
            raise ValueError("`ms` must be a positive number of milliseconds")

    def get_limit_seconds(self, frame_count: int) -> float:
        """Return the limit for a run that produces `frame_count` frames (0 if it produces none)."""
        return self.ms * (frame_count or 1) / 1e3

    def describe_limit(self, frame_count: int) -> str:
        """Return the origin of that limit, for a failure message."""
        description = f"your budget of {self.ms:g} ms"
        return f"{description} a frame" if frame_count > 1 else description


def read_budgets(path: Path) -> list[Budget]:
    """Read the budgets file at `path`."""
    return read_rules(path, "budget", Budget)


def list_unused_budgets(budgets: Sequence[Budget], run: Run) -> list[str]:
    """Return a message for each budget that matches no timed case of `run`."""
    timed_results = [result for result in run.results if result.time_ms]
    # A shared file may hold budgets for backends that this run did not select or could not start.
    other_names = set(run.offered_backends) - {result.backend for result in timed_results}
    budgets = [
        budget
        for budget in budgets
        if any(budget.matches_backend(result.backend) for result in timed_results)
        or not (any(map(budget.matches_backend, other_names)) or budget.backend.startswith("ggml-"))
    ]
    return [
        f"the budget for {budget.backend} {budget.case} matches no timed case of this run"
        for budget in budgets
        if not any(budget.matches(result.backend, result.id) for result in timed_results)
    ]
