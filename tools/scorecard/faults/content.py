"""Faults that appear only on particular input values."""

from typing import Any

import numpy as np

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.tools.scorecard import engine
from ttsconform.tools.scorecard.arithmetic import wrap_kernel
from ttsconform.tools.scorecard.variant import create_value_fault


def _average_without_subtracting_max(scores: Array, v: Array) -> Any:
    return np.exp(scores) @ v / np.exp(scores).sum(axis=-1, keepdims=True)


def _average_relative_to_peak(squares: Array) -> Any:
    """Divide by the row's peak so that the sum cannot overflow. A row of zeros gives NaN."""
    peak = squares.max(axis=-1, keepdims=True)
    return engine.compute_row_mean(squares / peak) * peak


FAULTS = (
    create_value_fault(
        "sine-range",
        "snake",
        "the sine is valid only up to 16 pi",
        wrap_kernel("snake", sin=lambda angles: np.sin(angles.clip(-16 * np.pi, 16 * np.pi))),
    ),
    create_value_fault(
        "tanh-overflow",
        "tanh",
        "it divides two exponentials, which overflow above 44",
        lambda x: (np.exp(2 * x) - 1) / (np.exp(2 * x) + 1),
    ),
    create_value_fault(
        "softmax-overflow",
        "attention",
        "the maximum score is not subtracted",
        wrap_kernel("attention", average_values=_average_without_subtracting_max),
    ),
    create_value_fault(
        "nan-on-silence",
        "rms_norm",
        "a row of zeros gives 0 / 0",
        wrap_kernel("rms_norm", average_squares=_average_relative_to_peak),
    ),
)
