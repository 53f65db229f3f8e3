"""Faults that compute a slightly different formula."""

from math import pi, sqrt
from typing import Any

import numpy as np

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.tools.scorecard import engine
from ttsconform.tools.scorecard.arithmetic import compute_sequential_mean, wrap_kernel
from ttsconform.tools.scorecard.variant import create_value_fault


def _compute_unbiased_variance(squares: Array) -> Any:
    return squares.sum(axis=-1, keepdims=True) / (squares.shape[-1] - 1)


def _run_one_pass_layer_norm(x: Array, gain: Array, shift: Array, *, eps: float) -> Any:
    rows = x.reshape(-1, len(gain))
    mean = compute_sequential_mean(rows)
    variance = compute_sequential_mean(rows * rows) - mean * mean
    return ((rows - mean) * (1 / np.sqrt(variance + eps)) * gain + shift).reshape(x.shape)


def _attend_with_longer_window(*inputs: Array, head_dim: int, window: int) -> Any:
    return engine.run_attention(*inputs, head_dim=head_dim, window=window + 1 if window else 0)


FAULTS = (
    create_value_fault(
        "rms-epsilon",
        "rms_norm",
        "epsilon is always 1e-6, where the vocoder has 1e-5",
        lambda x, gain, eps: engine.run_rms_norm(x, gain, eps=1e-6),
    ),
    create_value_fault(
        "layer-norm-epsilon",
        "layer_norm",
        "epsilon is 1e-5 instead of 1e-6",
        lambda *inputs, eps: engine.run_layer_norm(*inputs, eps=1e-5),
    ),
    create_value_fault(
        "unbiased-variance",
        "layer_norm",
        "the variance divides by n - 1",
        wrap_kernel("layer_norm", average_squares=_compute_unbiased_variance),
    ),
    create_value_fault(
        "one-pass-variance",
        "layer_norm",
        "the variance is E[x^2] - mean^2, which turns negative at a large mean",
        _run_one_pass_layer_norm,
    ),
    create_value_fault(
        "tanh-gelu",
        "gelu",
        "the tanh approximation replaces the exact GELU",
        lambda x: x / 2 * (1 + np.tanh(sqrt(2 / pi) * (x + 0.044715 * x * x * x))),
    ),
    create_value_fault(
        "window-off-by-one", "attention", "a sliding window is one key too long", _attend_with_longer_window
    ),
    create_value_fault(
        "rope-position",
        "rope",
        "positions count from one",
        lambda x, positions, **attrs: engine.run_rope(x, positions + 1, **attrs),
    ),
    create_value_fault(
        "default-slope", "leaky_relu", "the slope is always 0.01", lambda x, slope: np.maximum(x, x * 0.01)
    ),
    create_value_fault(
        "pcm-clamp",
        "clamp",
        "the upper limit is 32,767 / 32,768, as in 16-bit audio",
        lambda x, low, high: x.clip(low, high * 32767 / 32768),
    ),
    create_value_fault(
        "printed-factor",
        "scale",
        "the factor was serialized as text with four decimals",
        lambda x, factor: x * round(factor, 4),
    ),
)
