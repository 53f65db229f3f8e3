"""Correct `conv1d` kernels that multiply in a transform domain: FFT and Winograd."""

from math import ceil
from typing import Any

import numpy as np

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.tools.scorecard.engine import Kernel, add_channel_bias, pad_signal

# Winograd's F(2, 3), for a tile of four inputs, three taps and two outputs.
WINOGRAD_INPUT_TRANSFORM = np.array([[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]], np.float32)
WINOGRAD_WEIGHT_TRANSFORM = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]], np.float32)
WINOGRAD_OUTPUT_TRANSFORM = np.array([[1, 1, 1, 0], [0, 1, -1, -1]], np.float32)


def run_fft_conv1d(x: Array, weight: Array, bias: Array | None = None, **attrs: int) -> Array:
    """Run `conv1d` by FFT, in tiles of 8 outputs."""
    y = _convolve_in_tiles(x, weight, _convolve_tiles_by_fft, outputs_per_tile=8, attrs=attrs)
    return add_channel_bias(y, bias)


def run_winograd_conv1d(x: Array, weight: Array, bias: Array | None = None, **attrs: int) -> Array:
    """Run `conv1d` by Winograd's F(2, 3), three taps at a time."""
    y = _convolve_in_tiles(x, weight, _convolve_tiles_by_winograd, outputs_per_tile=2, attrs=attrs)
    return add_channel_bias(y, bias)


def _convolve_in_tiles(
    x: Array, weight: Array, convolve_tiles: Kernel, outputs_per_tile: int, attrs: dict[str, int]
) -> Any:
    """Split `x` into overlapping tiles, convolve them and join the results.

    `convolve_tiles` maps [..., groups, input channels, tiles, inputs per tile] and the grouped weight to
    [..., groups, output channels, tiles, outputs per tile].
    """
    output_channels, group_input_channels, tap_count = weight.shape
    group_count = attrs["groups"]
    dilation = attrs["dilation"]
    batch_shape = x.shape[:-2]
    unstrided_length = x.shape[-1] + attrs["pad_left"] + attrs["pad_right"] - dilation * (tap_count - 1)
    padded_weight = pad_signal(weight, 0, -tap_count % 3)  # Winograd takes three taps at a time
    grouped_weight = padded_weight.reshape(
        group_count, output_channels // group_count, group_input_channels, -1
    )
    inputs_per_tile = outputs_per_tile + grouped_weight.shape[-1] - 1
    tile_count = ceil(unstrided_length / (outputs_per_tile * dilation))

    # Each phase of a dilated convolution is an undilated convolution.
    tile_starts = np.arange(tile_count)[:, None] * outputs_per_tile * dilation + np.arange(dilation)
    indices = tile_starts.reshape(-1, 1) + dilation * np.arange(inputs_per_tile)
    tiles = pad_signal(x, attrs["pad_left"], int(indices.max()))[..., indices]
    tiles = tiles.reshape(*batch_shape, group_count, group_input_channels, -1, inputs_per_tile)

    y = convolve_tiles(tiles, grouped_weight)
    y = y.reshape(*batch_shape, output_channels, tile_count, dilation, outputs_per_tile).swapaxes(-1, -2)
    return y.reshape(*y.shape[:-3], -1)[..., : unstrided_length : attrs["stride"]]


def _multiply_at_each_point(weight: Array, tiles: Array) -> Any:
    """Multiply over the channels at each point of a transform, which is the last axis."""
    weight_by_point = np.ascontiguousarray(np.moveaxis(weight, -1, -3))
    tiles_by_point = np.ascontiguousarray(np.moveaxis(tiles, -1, -3))
    return np.moveaxis(weight_by_point @ tiles_by_point, -3, -1)


def _convolve_tiles_by_fft(tiles: Array, weight: Array) -> Any:
    inputs_per_tile = tiles.shape[-1]
    spectra = _multiply_at_each_point(np.fft.rfft(weight, inputs_per_tile).conj(), np.fft.rfft(tiles))
    return np.fft.irfft(spectra, inputs_per_tile)[..., : inputs_per_tile - weight.shape[-1] + 1]


def _convolve_tiles_by_winograd(tiles: Array, weight: Array) -> Any:
    products = (
        _multiply_at_each_point(
            weight[..., tap : tap + 3] @ WINOGRAD_WEIGHT_TRANSFORM.T,
            tiles[..., tap : tap + 4] @ WINOGRAD_INPUT_TRANSFORM.T,
        )
        for tap in range(0, weight.shape[-1], 3)
    )
    transformed_output: Any = sum(products)
    return transformed_output @ WINOGRAD_OUTPUT_TRANSFORM.T
