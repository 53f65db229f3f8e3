"""Groups results into the four status categories that the reports show, and orders them by severity."""

from collections.abc import Iterable
from typing import Literal, get_args

from ttsconform.suites.results.run_status import forbids_skips, is_failure
from ttsconform.suites.results.schema import FAILING_VERDICTS, VERDICTS, BackendInfo, Result

# In descending order of severity. "known" is an expected failure. These are also CSS classes and URL values.
StatusCategory = Literal["fail", "known", "skip", "pass"]
STATUS_ICONS: dict[StatusCategory, str] = {"fail": "✕", "known": "!", "skip": "○", "pass": "✓"}

_CATEGORY_RANKS = {category: rank for rank, category in enumerate(get_args(StatusCategory))}
_VERDICT_RANKS = {verdict: rank for rank, verdict in enumerate(VERDICTS)}


class ResultClassifier:
    """Classifies the results of `backends`. Whether a backend is required decides if a skip fails."""

    def __init__(self, backends: Iterable[BackendInfo]) -> None:
        self._required_names = {backend.name for backend in backends if forbids_skips(backend)}

    def get_status_category(self, result: Result) -> StatusCategory:
        """Return the category of `result`, which is "fail" exactly if it fails the run."""
        if is_failure(result, is_required=result.backend in self._required_names):
            return "fail"
        if result.verdict in FAILING_VERDICTS:
            return "known"
        return "pass" if result.verdict == "pass" else "skip"

    def get_severity_key(self, result: Result) -> tuple[int, int, bool]:
        """Return a sort key that puts the most severe result first, and an op before a whole stage."""
        category = self.get_status_category(result)
        return _CATEGORY_RANKS[category], _VERDICT_RANKS[result.verdict], result.op is None
