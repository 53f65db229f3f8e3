"""Expected failures: each lists some cases, their verdict and a reason."""

import glob
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from ttsconform.suites.results.rules import Rule, matches_pattern, normalize_text, read_rules
from ttsconform.suites.results.schema import FAILING_VERDICTS, SKIP_VERDICTS, Result, Run

EXPECTABLE_VERDICTS = (*FAILING_VERDICTS, *SKIP_VERDICTS)


class Expectation(Rule, frozen=True, kw_only=True):
    """One `[[expect]]` table of an expectations file."""

    verdict: str
    reason: str
    version: str = "*"  # a pattern for the engine's version

    def __post_init__(self) -> None:
        if normalize_text(self.verdict) not in EXPECTABLE_VERDICTS:
            raise ValueError(f"verdict {self.verdict!r} is none of {', '.join(EXPECTABLE_VERDICTS)}")
        if not self.reason.strip():
            raise ValueError("an expectation needs a reason")

    def matches_case(self, result: Result) -> bool:
        """Return whether the backend and the case id of `result` match, whatever its verdict."""
        return self.matches(result.backend, result.id)

    def matches_verdict(self, result: Result) -> bool:
        """Return whether `result` is a matching case and has the expected verdict."""
        return normalize_text(self.verdict) == result.verdict and self.matches_case(result)

    @property
    def is_literal(self) -> bool:
        """Whether it names one case on one backend, so that a single result can disprove it."""
        has_version_range = self.version != "*" and glob.has_magic(self.version)
        return not (glob.has_magic(self.backend) or glob.has_magic(self.case) or has_version_range)


class ExpectationIndex:
    """Finds the expectations of a result. Those that name a case without wildcards take constant time."""

    def __init__(self, expectations: Sequence[Expectation]) -> None:
        self.expectations = expectations
        self._indices_by_case: dict[str | None, list[int]] = defaultdict(list)  # None for patterns
        for index, expectation in enumerate(expectations):
            case_id = None if glob.has_magic(expectation.case) else normalize_text(expectation.case)
            self._indices_by_case[case_id].append(index)

    def find_matches(self, result: Result, engine_version: str) -> list[Expectation]:
        """Return the expectations that match the backend, the case and `engine_version`, in file order."""
        indices = [*self._indices_by_case.get(normalize_text(result.id), ()), *self._indices_by_case[None]]
        candidates = [self.expectations[index] for index in sorted(indices)]
        return [
            expectation
            for expectation in candidates
            if expectation.matches_case(result) and matches_pattern(engine_version, expectation.version)
        ]

    def apply_to(self, result: Result, engine_version: str) -> None:
        """Set `result.expected` and `result.expectation` from the first matching expectation."""
        case_matches = self.find_matches(result, engine_version)
        verdict_matches = [expectation for expectation in case_matches if expectation.matches_verdict(result)]
        result.expected = bool(verdict_matches)
        if verdict_matches:
            result.expectation = verdict_matches[0].reason
        elif case_matches:
            result.expectation = f"expected {case_matches[0].verdict}: {case_matches[0].reason}"

    def collect_verdicts(self, runs: Sequence[Run]) -> dict[Expectation, set[str]]:
        """Return the verdicts in `runs` of each expectation's cases."""
        verdicts: dict[Expectation, set[str]] = {expectation: set() for expectation in self.expectations}
        for run in runs:
            versions = get_engine_versions(run)
            for result in run.results:
                for expectation in self.find_matches(result, versions[result.backend]):
                    verdicts[expectation].add(result.verdict)
        return verdicts

    def list_stale_messages(self, run: Run) -> list[str]:
        """Return a message for each expectation whose cases all pass in `run`, or that matches none."""
        messages = []
        for expectation, verdicts in self.collect_verdicts([run]).items():
            patterns = f"{expectation.backend} {expectation.case}"
            if verdicts == {"pass"}:
                advice = ": remove it" if expectation.is_literal else " in the cases that this run selected"
                messages.append(f"{patterns} is expected to be {expectation.verdict}, and now passes{advice}")
            elif not verdicts and expectation.version == "*":
                messages.append(f"{patterns} matches no case of this run")
        return messages


def get_engine_versions(run: Run) -> dict[str, str]:
    """Return the engine's version by backend name; "" for a backend that `run` does not describe."""
    return defaultdict(str, {backend.name: backend.version for backend in run.backends})


def read_expectations(path: Path) -> list[Expectation]:
    """Read the expectations file at `path`."""
    return read_rules(path, "expect", Expectation)
