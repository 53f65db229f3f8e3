"""Runs one engine variant through the suite, and applies the peer rules to the same outputs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.precision import Contract
from ttsconform.suites.api import ConformanceRun
from ttsconform.suites.cases.case_types import Case, ReplayCase
from ttsconform.suites.cases.tiers import Tier
from ttsconform.suites.checks.roofline import DeviceRates
from ttsconform.suites.checks.value_check import comparison_observers
from ttsconform.suites.execution.calibration import calibrate_host
from ttsconform.tools.scorecard.case_selection import generate_cases_to_run
from ttsconform.tools.scorecard.peer_rules import find_rejecting_rules
from ttsconform.tools.scorecard.runner import create_backend
from ttsconform.tools.scorecard.score import UNCHECKED_VERDICTS, Score
from ttsconform.tools.scorecard.variant import EngineVariant

TIMEOUT_SECONDS = 60.0
HANG_FAULT_TIMEOUT_SECONDS = 2.0


def score_variant(variant: EngineVariant, cases: Sequence[Case], tier: Tier) -> Score:
    """Run those of `cases` that can change the score of `variant`, in a worker of its own."""
    calibration = calibrate_host()
    rates = DeviceRates(calibration.flops_per_second, calibration.bytes_per_second, launch_seconds=0)
    backend = create_backend(variant, rates)
    timeout_seconds = HANG_FAULT_TIMEOUT_SECONDS if "hang" in variant.expected_verdicts else TIMEOUT_SECONDS
    score = Score(variant)
    with ConformanceRun(
        [backend],
        tier,
        timeout_seconds=timeout_seconds,
        watchdog_seconds=variant.watchdog_seconds,
        skips_timing=not variant.is_timed,
    ) as run:
        run.describe_backend(backend.name)  # calibrates now, so that the peer rules do not see those outputs
        for case in generate_cases_to_run(score, cases):
            with _collect_peer_rejections(score, case) as rejecting_rules:
                result = run.run_case(backend.name, case)
            score.results.append(result)
            if result.verdict not in UNCHECKED_VERDICTS:  # such a case counts for no rule
                score.rejecting_rules |= rejecting_rules
    return score


def _is_scored_by_peers(variant: EngineVariant, case: Case) -> bool:
    """A peer rule can detect a fault in any case, but gets a false alarm only on a replay of one op."""
    if variant.is_fault:
        return variant.is_numerical_fault
    return isinstance(case, ReplayCase) and case.op is not None


@contextmanager
def _collect_peer_rejections(score: Score, case: Case) -> Iterator[set[str]]:
    """Yield a set that receives the name of each peer rule that rejects an output that the suite checks."""
    rejecting_rules = set(score.rejecting_rules)

    def apply_peer_rules(actual: Array, expected: Array, op: str | None, contract: Contract) -> None:
        if op is None or op in score.variant.kernels:
            rejecting_rules.update(
                find_rejecting_rules(actual, expected, op, contract.output, skipped_rules=rejecting_rules)
            )

    if _is_scored_by_peers(score.variant, case):
        comparison_observers.append(apply_peer_rules)
    try:
        yield rejecting_rules
    finally:
        comparison_observers.clear()
