"""A plain f32 engine in numpy. Each fault and each correct variant replaces some of its kernels.

A kernel's keyword parameters that are not op attributes, such as `matmul`, are replaceable subroutines.
"""

from collections.abc import Callable
from math import sqrt
from typing import Any

import ml_dtypes
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.schemas import get_row_range

type Kernel = Callable[..., Any]  # (*inputs, **attrs) -> output

# Abramowitz and Stegun, formula 7.1.26.
ERF_SCALE = 0.3275911
ERF_COEFFICIENTS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


def round_to_f16(x: Array) -> Array:
    """Round to f16 precision, and return f32."""
    return x.astype(np.float16).astype(np.float32)


def round_to_bf16(x: Array) -> Array:
    """Round to bf16 precision, and return f32."""
    return x.astype(ml_dtypes.bfloat16).astype(np.float32)


def pad_signal(x: Array, left_count: int, right_count: int) -> Array:
    """Pad the last axis with zeros."""
    y = np.zeros((*x.shape[:-1], left_count + x.shape[-1] + right_count), x.dtype)
    y[..., left_count : left_count + x.shape[-1]] = x
    return y


def add_channel_bias(y: Array, bias: Array | None) -> Array:
    """Add an optional bias to a signal of shape [..., channels, length]."""
    return y if bias is None else y + bias[:, None]


def compute_row_mean(rows: Array) -> Any:
    """Compute the mean over the last axis, keeping that axis."""
    return rows.mean(axis=-1, keepdims=True)


def compute_softmax_average(scores: Array, v: Array) -> Any:
    """Average the rows of `v`, weighted by the softmax of `scores`."""
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights @ v / weights.sum(axis=-1, keepdims=True)


def run_linear(x: Array, weight: Array, bias: Array | None = None, *, matmul: Kernel = np.matmul) -> Any:
    """Run `linear`."""
    y = matmul(x, weight.T)
    return y if bias is None else y + bias


def run_conv1d(
    x: Array, weight: Array, bias: Array | None = None, *, matmul: Kernel = np.matmul, **attrs: int
) -> Array:
    """Run `conv1d` as im2col followed by a matrix product."""
    output_channels, group_input_channels, tap_count = weight.shape
    group_count = attrs["groups"]
    dilation = attrs["dilation"]
    batch_shape = x.shape[:-2]
    term_count = group_input_channels * tap_count
    x = pad_signal(x, attrs["pad_left"], attrs["pad_right"])
    windows = sliding_window_view(x, dilation * (tap_count - 1) + 1, axis=-1)
    windows = windows[..., :: attrs["stride"], ::dilation]
    columns = np.ascontiguousarray(windows.swapaxes(-1, -2)).reshape(
        *batch_shape, group_count, term_count, -1
    )
    y = matmul(weight.reshape(group_count, -1, term_count), columns)
    return add_channel_bias(y.reshape(*batch_shape, output_channels, -1), bias)


def run_conv_transpose1d(
    x: Array, weight: Array, bias: Array | None = None, *, matmul: Kernel = np.matmul, **attrs: int
) -> Array:
    """Run `conv_transpose1d` as a matrix product followed by overlap-add."""
    input_channels, _, tap_count = weight.shape
    group_count = attrs["groups"]
    stride = attrs["stride"]
    batch_shape = x.shape[:-2]
    length = x.shape[-1]
    grouped_weight = weight.reshape(group_count, input_channels // group_count, -1).swapaxes(-1, -2)
    tap_outputs = matmul(grouped_weight, x.reshape(*batch_shape, group_count, -1, length))
    tap_outputs = tap_outputs.reshape(*batch_shape, -1, tap_count, length)
    y = np.zeros((*tap_outputs.shape[:-2], (length - 1) * stride + tap_count), x.dtype)
    for tap in range(tap_count):
        y[..., tap : tap + (length - 1) * stride + 1 : stride] += tap_outputs[..., tap, :]
    return add_channel_bias(y[..., attrs["trim_left"] : y.shape[-1] - attrs["trim_right"]], bias)


def run_rms_norm(x: Array, gain: Array, *, eps: float, average_squares: Kernel = compute_row_mean) -> Any:
    """Run `rms_norm`."""
    rows = x.reshape(-1, len(gain))
    return (rows / np.sqrt(average_squares(rows * rows) + eps) * gain).reshape(x.shape)


def run_layer_norm(
    x: Array, gain: Array, shift: Array, *, eps: float, average_squares: Kernel = compute_row_mean
) -> Any:
    """Run `layer_norm` in two passes."""
    rows = x.reshape(-1, len(gain))
    centered_rows = rows - compute_row_mean(rows)
    normalized_rows = run_rms_norm(centered_rows, gain, eps=eps, average_squares=average_squares)
    return (normalized_rows + shift).reshape(x.shape)


def run_rope(
    x: Array, positions: Array, *, head_dim: int, theta: float, sin: Kernel = np.sin, cos: Kernel = np.cos
) -> Array:
    """Run `rope`."""
    frequencies = (theta ** -(np.arange(0, head_dim, 2) / head_dim)).astype(x.dtype)
    angles = positions.astype(x.dtype)[:, None, None] * frequencies
    sine = sin(angles)
    cosine = cos(angles)
    first_half, second_half = np.split(x.reshape(len(x), -1, head_dim), 2, axis=-1)
    halves = [first_half * cosine - second_half * sine, second_half * cosine + first_half * sine]
    return np.concatenate(halves, axis=-1).reshape(x.shape)


def run_attention(
    q: Array,
    k: Array,
    v: Array,
    positions: Array,
    *,
    head_dim: int,
    window: int,
    average_values: Kernel = compute_softmax_average,
) -> Any:
    """Run causal `attention`. A `window` of 0 is unlimited."""
    distances = positions[:, None] - np.arange(len(k))
    is_visible = (distances >= 0) & (distances < (window or np.inf))
    kv_head_count = k.shape[1] // head_dim

    def split_heads(rows: Array) -> Array:
        return rows.reshape(len(rows), kv_head_count, -1, head_dim).transpose(1, 2, 0, 3)

    scores = split_heads(q) @ split_heads(k).swapaxes(-1, -2) / sqrt(head_dim)
    masked_scores = np.where(is_visible, scores, -np.inf)
    return average_values(masked_scores, split_heads(v)).transpose(2, 0, 1, 3).reshape(q.shape)


def run_kv_write(cache: Array, rows: Array, positions: Array) -> Array:
    """Run `kv_write` in place."""
    cache[positions] = rows
    return cache


def run_silu(x: Array) -> Any:
    """Run `silu`."""
    return x / (1 + np.exp(-x))


def run_gelu(x: Array) -> Any:
    """Run the exact `gelu`, with a polynomial for erf."""
    t = 1 / (1 + ERF_SCALE / sqrt(2) * np.abs(x))
    polynomial = np.zeros_like(x)
    for coefficient in ERF_COEFFICIENTS:
        polynomial = (polynomial + coefficient) * t
    tail_probability = polynomial * np.exp(-x * x / 2) / 2
    return x * np.where(x < 0, tail_probability, 1 - tail_probability)


def run_snake(x: Array, frequency: Array, gain: Array, *, sin: Kernel = np.sin) -> Any:
    """Run `snake`."""
    return x + gain[:, None] * sin(x * frequency[:, None]) ** 2


def run_slice(x: Array, **attrs: int) -> Array:
    """Run `slice`, returning a view."""
    return x[get_row_range(attrs, len(x))]


KERNELS: dict[str, Kernel] = {
    "embedding": lambda weight, ids: weight[ids],
    "linear": run_linear,
    "rms_norm": run_rms_norm,
    "layer_norm": run_layer_norm,
    "rope": run_rope,
    "attention": run_attention,
    "kv_write": run_kv_write,
    "swiglu": lambda gate, up: run_silu(gate) * up,
    "silu": run_silu,
    "gelu": run_gelu,
    "tanh": np.tanh,
    "leaky_relu": lambda x, slope: np.maximum(x, x * slope),
    "clamp": lambda x, low, high: x.clip(low, high),
    "snake": run_snake,
    "add": np.add,
    "mul": np.multiply,
    "scale": lambda x, factor: x * factor,
    "conv1d": run_conv1d,
    "conv_transpose1d": run_conv_transpose1d,
    "transpose": lambda x: x.swapaxes(-1, -2).copy(),
    "concat": lambda a, b: np.concatenate([a, b]),
    "slice": run_slice,
}
