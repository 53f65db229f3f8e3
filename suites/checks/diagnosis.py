"""Describes a wrong output: where its mismatches are, and which kind of fault gives that pattern."""

from collections.abc import Callable, Sequence

import numpy as np

from ttsconform.fixtures.ops.encoding import Array, encode_tensor
from ttsconform.fixtures.ops.oracle import ExpectedValue
from ttsconform.fixtures.ops.precision import FORMATS, Contract
from ttsconform.suites.checks.tolerance import MAX_ERROR_SIGMAS, compare_values

TILE_SIZES = (256, 128, 64, 32, 16, 8)
MAX_SHIFT = 16
MIN_PATTERN_FRACTION = 0.7  # of the elements, for a range or a shift to be reported
SIGNAL_AXIS_NAMES = ("batch", "channel", "sample")
SEQUENCE_AXIS_NAMES = ("batch", "row", "column")
LOWER_PRECISION_CONTRACTS = {
    "with f16 or TF32 operands": Contract("f16"),
    "in f16": Contract("f16", "f16", "f16"),
    "in bf16": Contract("bf16", "f32", "bf16"),
}

type ContractEvaluator = Callable[[Contract], ExpectedValue]


def diagnose_error(
    actual: Array,
    expected: ExpectedValue,
    error_ratios: Array,
    *,
    inputs: Sequence[Array],
    evaluate_under: ContractEvaluator | None,
    is_signal: bool,
    indices: Sequence[Array],
    shape: Sequence[int],
) -> str:
    """Describe the location of the mismatches and the likely kind of fault.

    `actual` may be a sample of an output of `shape`: `indices` gives each axis's indices in that output.
    `evaluate_under` gives the expected value under another contract, to recognize a lower precision.
    """
    axis_names = SIGNAL_AXIS_NAMES if is_signal else SEQUENCE_AXIS_NAMES
    mismatches = error_ratios > 1
    location = _describe_location(mismatches, axis_names[-len(shape) :], indices, shape)
    fault_kind = _classify_fault(actual, expected, mismatches, inputs, evaluate_under)
    return f"{location}; {fault_kind}" if fault_kind else location


def _describe_location(
    mismatches: Array, axis_names: Sequence[str], indices: Sequence[Array], shape: Sequence[int]
) -> str:
    if not mismatches.any():
        return "the error is spread over the whole output"
    if np.count_nonzero(mismatches) == 1 < mismatches.size:
        position = np.unravel_index(mismatches.argmax(), mismatches.shape)
        coordinates = [
            f"{name} {axis_indices[index]:,}"
            for name, axis_indices, index in zip(axis_names, indices, position, strict=True)
        ]
        return f"one element is bad, at {', '.join(coordinates)}"
    patterns = []
    for axis, (name, checked_indices, size) in enumerate(zip(axis_names, indices, shape, strict=True)):
        other_axes = tuple(other for other in range(mismatches.ndim) if other != axis)
        mismatch_indices = checked_indices[mismatches.any(axis=other_axes)]
        if len(mismatch_indices) < len(checked_indices):
            patterns.append(_describe_axis_pattern(mismatch_indices, checked_indices, name, size))
    return f"the bad elements are {' and '.join(filter(None, patterns)) or 'all over the output'}"


def _describe_axis_pattern(mismatch_indices: Array, checked_indices: Array, axis_name: str, size: int) -> str:
    first = mismatch_indices[0]
    last = mismatch_indices[-1]
    if len(mismatch_indices) == 1:
        if first == size - 1:
            return f"in the last {axis_name} ({first:,})"
        return f"in {axis_name} {first:,} alone"
    for tile_size in TILE_SIZES:
        if len(mismatch_indices) > 2 and np.isin(mismatch_indices % tile_size, (0, tile_size - 1)).all():
            return f"at the edges of tiles of {tile_size} {axis_name}s"
    range_count = np.count_nonzero((checked_indices >= first) & (checked_indices <= last))
    if len(mismatch_indices) < MIN_PATTERN_FRACTION * range_count:
        return ""
    if last != checked_indices[-1]:
        return f"in {axis_name}s {first:,} to {last:,}"
    if first > checked_indices[0]:
        return f"in the tail, from {axis_name} {first:,} on"
    return ""


def _classify_fault(
    actual: Array,
    expected: ExpectedValue,
    mismatches: Array,
    inputs: Sequence[Array],
    evaluate_under: ContractEvaluator | None,
) -> str:
    if not mismatches.any():
        mismatches = np.ones_like(mismatches)
    wrong_values = actual[mismatches].astype(np.float64)
    if not np.isfinite(wrong_values).all():
        return _describe_non_finite(wrong_values, [*inputs, expected.value])
    if not wrong_values.any() or (wrong_values.size > 1 and np.ptp(wrong_values) == 0):
        return f"stale or never written: they are all {wrong_values[0]:g}"
    if any(x.shape == actual.shape and np.array_equal(x[mismatches], actual[mismatches]) for x in inputs):
        return "stale: they still hold the input"
    if wrong_values.size > 3:
        pattern = (
            _detect_scaling(wrong_values, expected, mismatches)
            or _detect_shift(actual, expected, mismatches)
            or _detect_row_scaling(actual, expected)
            or _detect_approximation(actual, expected, inputs)
        )
        if pattern:
            return pattern
    if evaluate_under and mismatches.mean() > 0.05:
        return _detect_lower_precision(actual, evaluate_under)
    return ""


def _describe_non_finite(wrong_values: Array, tensors: Sequence[Array]) -> str:
    peak = max(float(np.abs(tensor).max()) for tensor in tensors)
    if peak > FORMATS["f16"].largest:
        return f"overflowed: the values reach {peak:.3g}, and f16 ends at 65,504"
    if np.isinf(wrong_values).any():
        return "overflowed"
    return "NaN: an intermediate overflow, or uninitialized memory"


def _detect_scaling(wrong_values: Array, expected: ExpectedValue, mismatches: Array) -> str:
    expected_values = expected.value[mismatches]
    factor = float(wrong_values @ expected_values / (expected_values @ expected_values or 1))
    bounds = MAX_ERROR_SIGMAS * expected.sigma[mismatches] * max(1, abs(factor))
    if np.all(np.abs(wrong_values - factor * expected_values) <= bounds):
        return f"scaled by {factor:.7g}"
    return ""


def _detect_shift(actual: Array, expected: ExpectedValue, mismatches: Array) -> str:
    positions = tuple(index[:: max(1, len(index) // 4096)] for index in np.nonzero(mismatches))
    for axis, axis_name in ((-1, "last"), (-2, "first")):
        for shift in range(-MAX_SHIFT, MAX_SHIFT + 1):
            shifted = list(positions)
            shifted[axis] = (positions[axis] - shift) % actual.shape[axis]
            errors = np.abs(actual[positions] - expected.value[tuple(shifted)])
            matches = errors <= MAX_ERROR_SIGMAS * expected.sigma[tuple(shifted)]
            if shift and matches.mean() > MIN_PATTERN_FRACTION:
                return f"shifted by {shift:+} along the {axis_name} axis"
    return ""


def _detect_row_scaling(actual: Array, expected: ExpectedValue) -> str:
    row_powers = np.square(expected.value).sum(axis=-1, keepdims=True)
    correlations = (actual * expected.value).sum(axis=-1, keepdims=True)
    factors = np.divide(correlations, row_powers, np.ones_like(row_powers), where=row_powers > 0)
    scaled = ExpectedValue(factors * expected.value, expected.sigma)
    if actual.shape[-1] < 8 or compare_values(actual, scaled).problem:
        return ""
    return f"each row is scaled, by {factors.min():.7g} to {factors.max():.7g}"


def _detect_approximation(actual: Array, expected: ExpectedValue, inputs: Sequence[Array]) -> str:
    """Detect an error that is smooth in the input: rounding errors of close inputs are uncorrelated."""
    if len(inputs) != 1 or inputs[0].shape != actual.shape or actual.size < 64:
        return ""
    step = max(1, actual.size // 512)
    sorted_inputs, order = np.unique(inputs[0].ravel()[::step], return_index=True)
    errors = (actual - expected.value).ravel()[::step][order]
    if len(sorted_inputs) < 32 or np.square(np.diff(errors)).sum() >= 0.2 * np.square(errors).sum():
        return ""
    worst_input = sorted_inputs[np.abs(errors).argmax()]
    return f"another formula: the error is smooth in the input, and peaks at {worst_input:.3g}"


def _detect_lower_precision(actual: Array, evaluate_under: ContractEvaluator) -> str:
    # A long f16 sum errs as much as bf16, so the output's mantissa bits must tell them apart.
    is_bf16 = np.array_equal(actual, encode_tensor(actual, "bf16").astype(actual.dtype))
    for description, contract in LOWER_PRECISION_CONTRACTS.items():
        if is_bf16 and contract.output != "bf16":
            continue
        if not compare_values(actual, evaluate_under(contract)).problem:
            return f"as if computed {description}"
    return ""
