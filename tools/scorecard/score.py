"""The results of one engine variant, and the outcome that follows from them."""

from dataclasses import dataclass, field
from enum import StrEnum

from ttsconform.suites.results.schema import FAILING_VERDICTS, Accuracy, Result
from ttsconform.tools.scorecard.variant import EngineVariant

UNCHECKED_VERDICTS = ("unsupported", "too-large")
LATENCY_VERDICTS = ("slow", "would-hang")


class Outcome(StrEnum):
    """How the suite did on one variant. Each value is the label that is printed."""

    CAUGHT = "caught"
    MISSED = "MISSED"
    WRONG_OP = "WRONG OP"
    TOO_NOISY = "TOO NOISY"
    CLEAN = "clean"
    FALSE_ALARM = "FALSE ALARM"
    NOT_RUN = "NOT RUN"

    @property
    def is_success(self) -> bool:
        """Whether the suite caught a fault, or passed a correct variant."""
        return self in (Outcome.CAUGHT, Outcome.CLEAN)


@dataclass
class Score:
    """The suite's results for `variant`, and the names of the peer rules that rejected an output."""

    variant: EngineVariant
    results: list[Result] = field(default_factory=list)
    rejecting_rules: set[str] = field(default_factory=set)

    @property
    def failures(self) -> list[Result]:
        """The failing results. Emulated arithmetic is slow, so latency counts only for a timed variant."""
        ignored_verdicts = () if self.variant.is_timed else LATENCY_VERDICTS
        return [
            result
            for result in self.results
            if result.verdict in FAILING_VERDICTS and result.verdict not in ignored_verdicts
        ]

    @property
    def accuracies(self) -> list[Accuracy]:
        """The accuracy of each case whose values were checked."""
        return [
            result.accuracy
            for result in self.results
            if result.accuracy and result.verdict not in UNCHECKED_VERDICTS
        ]

    @property
    def detecting_result(self) -> Result | None:
        """The first failure that has an expected verdict and names no other op."""
        for result in self.failures:
            if result.verdict in self.variant.expected_verdicts and not self._names_other_op(result):
                return result
        return None

    @property
    def undetected_ops(self) -> set[str]:
        """For a generated variant, the faulty ops that no case of their own has detected."""
        if not self.variant.is_generated:
            return set()
        detected_ops = {
            result.op for result in self.failures if result.verdict in self.variant.expected_verdicts
        }
        return self.variant.kernels.keys() - detected_ops

    @property
    def false_alarms(self) -> list[Result]:
        """Every failure of a correct variant; for a fault, those that name an op that it is not in."""
        if not self.variant.is_fault:
            return self.failures
        return [result for result in self.failures if self._names_other_op(result)]

    @property
    def is_too_noisy(self) -> bool:
        """Whether this is a timing fault that went undetected, with at least one `noisy` result."""
        if self.variant.get_delay_seconds is None or self.detecting_result:
            return False
        return any(result.verdict == "noisy" for result in self.results)

    @property
    def outcome(self) -> Outcome:
        """The overall outcome for the variant."""
        if self.false_alarms:
            return Outcome.WRONG_OP if self.variant.is_fault else Outcome.FALSE_ALARM
        if not self.variant.is_fault:
            return Outcome.CLEAN if self.accuracies else Outcome.NOT_RUN
        if self.detecting_result and not self.undetected_ops:
            return Outcome.CAUGHT
        return Outcome.TOO_NOISY if self.is_too_noisy else Outcome.MISSED

    def _names_other_op(self, result: Result) -> bool:
        op = result.op or result.failing_op
        return op is not None and op not in self.variant.kernels
