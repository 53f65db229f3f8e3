"""Compares an output with its expected value, element by element, in units of the contract's sigma."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.oracle import ExpectedValue
from ttsconform.fixtures.ops.precision import FORMATS, Contract
from ttsconform.golden.format import OutputKind
from ttsconform.suites.results.schema import Accuracy

MAX_ERROR_SIGMAS = 6.0
MAX_RMS_SIGMAS = 1.5
MIN_RMS_ELEMENT_COUNT = 16  # a smaller output has no meaningful average: the element limit applies
NON_FINITE_ERROR = 1e30  # stands for NaN, infinity or a wrong shape
EXACT_SIGMA = 0.25 / MAX_ERROR_SIGMAS  # every term of an exact probe has magnitude 1
STAGE_SIGMAS = 2.0  # margin, because one perturbed run is a single random sample
MAX_RELATIVE_STAGE_SIGMA = 0.2  # of the signal, whatever the contract
AUDIO_WINDOW_SAMPLES = 128
# Rounding to nearest has no bias. Truncating both operands to TF32 in 50 successive products gives this.
MAX_GAIN_ERROR = 50 * 2 * 2.0**-11
MAX_GAIN_TO_RESIDUAL_RATIO = 2
ERROR_MAP_SHAPE = (16, 48)


class Comparison(NamedTuple):
    """The result of comparing one output with its expected value."""

    accuracy: Accuracy
    problem: str  # empty when the output is within tolerance
    error_ratios: Array  # each element's error divided by its bound


def compare_values(
    actual: Array, expected: ExpectedValue, output_kind: OutputKind | None = None
) -> Comparison:
    """Check each element's error and the RMS error. `output_kind` adds the check for audio or logits."""
    if actual.shape != expected.value.shape:
        return report_wrong_shape(actual.shape, expected.value.shape)
    error_ratios = _compute_error_ratios(actual, expected)
    flat_ratios = error_ratios.ravel()
    mean_square = flat_ratios @ flat_ratios / max(flat_ratios.size, MIN_RMS_ELEMENT_COUNT)
    rms_ratio = np.sqrt(mean_square) * MAX_ERROR_SIGMAS / MAX_RMS_SIGMAS
    accuracy = Accuracy(
        worst=_round_ratio(flat_ratios.max()),
        rms=_round_ratio(min(rms_ratio, NON_FINITE_ERROR)),
        checked_count=flat_ratios.size,
        mismatch_count=int(np.count_nonzero(flat_ratios > 1)),
    )
    problem = ""
    if accuracy.mismatch_count:
        problem = _describe_worst_element(actual, expected, int(flat_ratios.argmax()), accuracy)
    elif rms_ratio > 1:
        problem = f"the RMS error is {rms_ratio:.3g} times its limit"
    elif output_kind == "audio":
        problem = _check_audio_windows(flat_ratios) or _check_gain(actual, expected.value)
    elif output_kind == "logits":
        problem = _check_top_token(actual, expected)
    if problem:
        accuracy.shape = actual.shape
        accuracy.map = _build_error_map(error_ratios)
    return Comparison(accuracy, problem, error_ratios)


def report_wrong_shape(actual_shape: Sequence[int], expected_shape: Sequence[int]) -> Comparison:
    """Return the failed comparison of an output that has another shape than expected."""
    accuracy = Accuracy(NON_FINITE_ERROR, NON_FINITE_ERROR, checked_count=0)
    problem = f"the output has shape {list(actual_shape)}, expected {list(expected_shape)}"
    return Comparison(accuracy, problem, np.empty(0))


def describe_range_overflow(contract: Contract, tensors: Sequence[Array]) -> str:
    """Say why the engine's f16 tensors cannot hold `tensors`; empty if they can. Indices are integers."""
    if contract.output != "f16":
        return ""
    peak = max(float(np.abs(tensor).max()) for tensor in tensors if tensor.dtype.kind == "f")
    if peak > FORMATS["f16"].largest:
        return f"its values reach {peak:.3g}, and the engine's f16 tensors end at 65,504"
    return ""


def derive_stage_bound(
    exact: Array, perturbed: ExpectedValue, output_kind: OutputKind | None
) -> ExpectedValue:
    """Derive each element's sigma from the local distance between the `perturbed` and `exact` runs."""
    error_power = np.square(perturbed.value - exact)
    signal_power = np.square(exact).mean() + FORMATS["f32"].smallest_normal
    local_powers = [
        error_power.mean(axis=-1, keepdims=True),
        error_power.mean(axis=-2, keepdims=True),
        error_power.mean() * (1 + exact**2 / signal_power),
    ]
    if output_kind == "audio":
        window = np.ones(min(AUDIO_WINDOW_SAMPLES, error_power.size))
        windowed_power = np.convolve(error_power.ravel(), window / len(window), "same")
        local_powers.append(windowed_power.reshape(error_power.shape))
    max_power = np.max(np.broadcast_arrays(*local_powers, perturbed.sigma**2), axis=0)
    max_sigma = MAX_RELATIVE_STAGE_SIGMA * np.sqrt(signal_power + exact**2)
    return ExpectedValue(exact, np.minimum(STAGE_SIGMAS * np.sqrt(max_power), max_sigma))


def compute_relative_error(actual: Array, exact: Array) -> float:
    """Return the relative L2 error, rounded to three digits."""
    if actual.shape != exact.shape:
        return NON_FINITE_ERROR
    with np.errstate(all="ignore"):
        error = np.linalg.norm(actual - exact) / (np.linalg.norm(exact) or 1)
    return float(f"{np.fmin(error, NON_FINITE_ERROR):.3g}")


def _compute_error_ratios(actual: Array, expected: ExpectedValue) -> Array:
    with np.errstate(all="ignore"):
        ratios: Array = np.subtract(actual, expected.value, order="C")
        ratios /= expected.sigma
        ratios *= 1 / MAX_ERROR_SIGMAS
        np.abs(ratios, out=ratios)
        np.fmin(ratios, NON_FINITE_ERROR, out=ratios)  # fmin replaces NaN too
    return ratios


def _describe_worst_element(
    actual: Array, expected: ExpectedValue, flat_index: int, accuracy: Accuracy
) -> str:
    index = [int(position) for position in np.unravel_index(flat_index, actual.shape)]
    bound = MAX_ERROR_SIGMAS * expected.sigma.flat[flat_index]
    message = (
        f"{accuracy.mismatch_count:,} of {accuracy.checked_count:,} elements are outside their bound; "
        f"expected {expected.value.flat[flat_index]:.7g} +/- {bound:.2g} at index {index}, "
        f"got {actual.flat[flat_index]:.7g}"
    )
    if accuracy.worst < NON_FINITE_ERROR:
        message += f" ({accuracy.worst:.3g} times the bound)"
    return message


def _check_audio_windows(error_ratios: Array) -> str:
    """Apply the RMS limit to each window, which detects a click that the whole average hides."""
    window_starts = np.arange(0, len(error_ratios), AUDIO_WINDOW_SAMPLES)
    window_powers = np.add.reduceat(error_ratios**2, window_starts) / AUDIO_WINDOW_SAMPLES
    rms_ratio = np.sqrt(window_powers.max()) * MAX_ERROR_SIGMAS / MAX_RMS_SIGMAS
    if rms_ratio <= 1:
        return ""
    start = window_starts[window_powers.argmax()]
    return (
        f"the error in the {AUDIO_WINDOW_SAMPLES} samples from {start:,} is {rms_ratio:.3g} times its limit"
    )


def _check_gain(actual: Array, exact: Array) -> str:
    """Detect an error that is mostly a change of level. Rounding errors are uncorrelated with the signal."""
    signal_norm = np.linalg.norm(exact)
    if exact.size < AUDIO_WINDOW_SAMPLES or not signal_norm:
        return ""
    gain = np.vdot(actual, exact) / signal_norm**2
    residual = np.linalg.norm(actual - gain * exact) / signal_norm
    if abs(gain - 1) <= max(MAX_GAIN_ERROR, MAX_GAIN_TO_RESIDUAL_RATIO * residual):
        return ""
    return f"the audio is scaled by {gain:.3f}, and rounding explains at most {MAX_GAIN_ERROR:.1%}"


def _check_top_token(actual: Array, expected: ExpectedValue) -> str:
    for actual_token, logits, sigma in zip(
        actual.argmax(axis=-1), expected.value, expected.sigma, strict=True
    ):
        expected_token = logits.argmax()
        bound = MAX_ERROR_SIGMAS * max(sigma[expected_token], sigma[actual_token])
        if logits[expected_token] - logits[actual_token] > bound:
            return f"it picks token {actual_token}, where token {expected_token} leads by more than the bound"
    return ""


def _round_ratio(ratio: float) -> float:
    return float(f"{ratio:.4g}")


def _build_error_map(error_ratios: Array) -> list[list[float]]:
    grid = error_ratios.reshape(-1, error_ratios.shape[-1])
    for axis, cell_count in enumerate(ERROR_MAP_SHAPE):
        starts = np.unique(np.linspace(0, grid.shape[axis], cell_count, endpoint=False).astype(int))
        grid = np.maximum.reduceat(grid, starts, axis=axis)
    return [[float(f"{ratio:.2g}") for ratio in row] for row in grid]
