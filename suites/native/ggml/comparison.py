"""Compares a ggml node's output with an expected value that may hold infinities and NaN."""

import numpy as np

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.oracle import ExpectedValue
from ttsconform.runners.isolation.process import WorkerFailure
from ttsconform.suites.checks.tolerance import compare_values
from ttsconform.suites.checks.value_check import ValueCheckResult


def check_tensor(actual: Array, expected: ExpectedValue) -> ValueCheckResult:
    """Check `actual`. An infinity must match exactly, and an element that is expected to be NaN is skipped.

    Raises WorkerFailure with `not-run` if that leaves nothing to check.
    """
    is_undefined = np.isnan(expected.value)
    if is_undefined.all():
        raise WorkerFailure("not-run", "the recorded inputs give NaN in every element, so none is checked")
    is_infinite = np.isinf(expected.value)
    if is_undefined.any() or is_infinite.any():
        is_accepted = is_undefined | (is_infinite & (actual == expected.value))
        actual = np.where(is_accepted, 0, actual)
        value = np.where(is_accepted, 0, expected.value)
        expected = ExpectedValue(value, np.where(is_undefined | is_infinite, 1, expected.sigma))
    comparison = compare_values(actual, expected)
    return ValueCheckResult(comparison.accuracy, comparison.problem)
