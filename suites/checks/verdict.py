"""The verdict of a case, as a pure function of its check results."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from ttsconform.suites.results.schema import VERDICTS, Verdict

type CheckName = Literal["values", "latency", "worker", "scenario"]


class CheckResult(NamedTuple):
    """The outcome of one check, or one worker failure."""

    check: CheckName
    verdict: Verdict
    message: str = ""


def determine_verdict(check_results: Sequence[CheckResult]) -> tuple[Verdict, str]:
    """Return the most severe verdict and its message; of equal verdicts, the earliest.

    The function is monotonic: one more failure never improves the verdict. `pass` needs checked values.
    """
    failures = [result for result in check_results if result.verdict != "pass"]
    if failures:
        worst = min(failures, key=lambda result: VERDICTS.index(result.verdict))
        return worst.verdict, worst.message
    if not any(result.check == "values" for result in check_results):
        return "not-run", "no output values were checked"
    return "pass", "; ".join(result.message for result in check_results if result.message)
