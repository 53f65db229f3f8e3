"""The properties of `determine_verdict`."""

from typing import get_args

from hypothesis import given, settings
from hypothesis import strategies as st

from ttsconform.suites.checks.verdict import CheckName, CheckResult, determine_verdict
from ttsconform.suites.results.schema import FAILING_VERDICTS, VERDICTS

CHECK_NAMES = st.sampled_from(get_args(CheckName.__value__))
FAILURES = st.builds(CheckResult, CHECK_NAMES, st.sampled_from(VERDICTS[:-1]), st.just(""))
CHECK_RESULTS = st.lists(
    FAILURES | st.builds(CheckResult, CHECK_NAMES, st.just("pass"), st.just("")), max_size=6
)
seeded = settings(derandomize=True, deadline=None, max_examples=300)


@seeded
@given(CHECK_RESULTS, FAILURES, st.integers(0, 6))
def test_adding_a_failure_in_any_phase_never_improves_the_verdict(results, failure, index):
    before, _ = determine_verdict(results)
    after, _ = determine_verdict([*results[:index], failure, *results[index:]])
    assert VERDICTS.index(after) <= min(VERDICTS.index(before), VERDICTS.index(failure.verdict))
    assert after in FAILING_VERDICTS or before not in FAILING_VERDICTS


@seeded
@given(CHECK_RESULTS)
def test_a_pass_needs_checked_values_and_no_failure(results):
    has_checked_values = any(result[:2] == ("values", "pass") for result in results)
    has_only_passes = all(result.verdict == "pass" for result in results)
    assert (determine_verdict(results)[0] == "pass") == (has_checked_values and has_only_passes)
