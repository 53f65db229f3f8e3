"""Convolutions. ggml's support no groups, and no batch reliably, so engines split the work into pieces."""

from contextlib import suppress
from math import prod

import numpy as np

from ttsconform.fixtures.ops.schemas import Shape
from ttsconform.runners.ggml.api import GGML_TYPES
from ttsconform.runners.ggml.builder import GgmlBuilder, GgmlTensor
from ttsconform.runners.protocol import Unsupported

STOCK_CONV1D_TENSOR_COUNT = 7  # that `ggml_conv_1d` creates


def lower_conv1d(
    builder: GgmlBuilder,
    x: GgmlTensor,
    weight: GgmlTensor,
    bias: GgmlTensor | None = None,
    *,
    stride: int,
    dilation: int,
    groups: int,
    pad_left: int,
    pad_right: int,
) -> GgmlTensor:
    """Emit `im2col` and `mul_mat`, the two calls inside `ggml_conv_1d`.

    That function itself would round an f32 signal to f16, or abort on it. The `stock-conv1d` mode calls it.
    """
    output_channels, input_channels, kernel_size = weight.shape
    output_length = (x.shape[-1] + pad_left + pad_right - dilation * (kernel_size - 1) - 1) // stride + 1
    symmetric_padding = pad_left
    if pad_left != pad_right:
        x = _pad_signal(builder, x, pad_left, pad_right)
        symmetric_padding = 0
    if builder.device.mode == "stock-conv1d":
        y = _emit_stock_conv1d(builder, x, weight, output_length, stride, symmetric_padding, dilation)
        return _add_bias(builder, y, bias)
    # The stride, padding and dilation of both axes, `is_2D`, and the result's type.
    im2col_arguments = (stride, 0, symmetric_padding, 0, dilation, 0, False, GGML_TYPES[weight.dtype])
    term_count = input_channels * kernel_size
    windows_shape = (groups, output_length, term_count)
    kernels = builder.reshape(weight, groups, output_channels // groups, term_count)
    results = []
    for batch_item in _split_rows(builder, x, prod(x.shape[:-2])):
        signal = builder.reshape(batch_item, groups, input_channels, x.shape[-1])
        windows = builder.emit(
            "im2col", weight, signal, *im2col_arguments, shape=windows_shape, dtype=weight.dtype
        )
        y = builder.emit(
            "mul_mat", windows, kernels, shape=(groups, output_channels // groups, output_length)
        )
        results.append(builder.reshape(y, output_channels, output_length))
    return _add_bias(builder, builder.concatenate(results, -2), bias)


def lower_conv_transpose1d(
    builder: GgmlBuilder,
    x: GgmlTensor,
    weight: GgmlTensor,
    bias: GgmlTensor | None = None,
    *,
    stride: int,
    groups: int,
    trim_left: int,
    trim_right: int,
) -> GgmlTensor:
    """Upsample each group of each batch item, then concatenate and trim the results."""
    input_channels, output_channels, kernel_size = weight.shape
    untrimmed_length = (x.shape[-1] - 1) * stride + kernel_size
    weight_matrix = builder.reshape(weight, input_channels, output_channels * kernel_size)
    kernels = [
        builder.reshape(group_weight, input_channels // groups, output_channels, kernel_size)
        for group_weight in _split_rows(builder, weight_matrix, groups)
    ]
    result_shape = (output_channels, untrimmed_length)
    upsample = _emit_col2im if builder.device.mode == "col2im" else _emit_conv_transpose
    results = [
        upsample(builder, kernels[index % groups], signal, stride, result_shape)
        for index, signal in enumerate(_split_rows(builder, x, prod(x.shape[:-2]) * groups))
    ]
    y = builder.concatenate(results, -2)
    if trim_left or trim_right:
        y = builder.copy_submatrix(y, range(y.shape[0]), range(trim_left, untrimmed_length - trim_right))
    return _add_bias(builder, y, bias)


def _emit_stock_conv1d(
    builder: GgmlBuilder, x: GgmlTensor, weight: GgmlTensor, output_length: int, *arguments: int
) -> GgmlTensor:
    """Call `ggml_conv_1d` or its depthwise form on all of `x`. `arguments` are stride, padding, dilation."""
    output_channels, group_channels, _ = weight.shape
    if group_channels == x.shape[-2]:
        function_name = "conv_1d"
    elif group_channels == 1 and output_channels == prod(x.shape[:-1]):
        function_name = "conv_1d_dw"
    else:
        raise Unsupported(f"ggml has no convolution for the signal {x} and the grouped weight {weight}")
    for _ in range(STOCK_CONV1D_TENSOR_COUNT):
        builder.node_pool.reserve_tensor()
    shape = (*x.shape[:-2], output_channels, output_length)
    y = builder.emit(function_name, weight, x, *arguments, shape=shape)
    return builder.reshape(y, prod(shape[:-1]), output_length)


def _emit_conv_transpose(
    builder: GgmlBuilder, kernel: GgmlTensor, signal: GgmlTensor, stride: int, result_shape: Shape
) -> GgmlTensor:
    return builder.emit("conv_transpose_1d", kernel, signal, stride, 0, 1, shape=result_shape)


def _emit_col2im(
    builder: GgmlBuilder, kernel: GgmlTensor, signal: GgmlTensor, stride: int, result_shape: Shape
) -> GgmlTensor:
    """Emit `mul_mat` for the taps of each input step, and `col2im_1d` to add them where they overlap."""
    input_channels, output_channels, kernel_size = kernel.shape
    tap_count = output_channels * kernel_size
    taps = builder.copy(builder.swap_axes(builder.reshape(kernel, input_channels, tap_count), -1))
    steps = builder.copy(builder.swap_axes(signal, -1))
    columns = builder.emit("mul_mat", taps, steps, shape=(signal.shape[-1], tap_count))
    return builder.emit("col2im_1d", columns, stride, output_channels, 0, shape=result_shape)


def _split_rows(builder: GgmlBuilder, x: GgmlTensor, part_count: int) -> list[GgmlTensor]:
    """Flatten `x` to a matrix, and split it into `part_count` matrices with equal row counts."""
    row_count = prod(x.shape[:-1])
    length = x.shape[-1]
    matrix = builder.reshape(x, row_count, length)
    if part_count == 1:
        return [matrix]
    rows_per_part = row_count // part_count
    return [
        builder.copy_submatrix(matrix, range(start, start + rows_per_part), range(length))
        for start in range(0, row_count, rows_per_part)
    ]


def _pad_signal(builder: GgmlBuilder, x: GgmlTensor, left: int, right: int) -> GgmlTensor:
    *outer_shape, length = x.shape
    if builder.api.has_pad_ext:
        with suppress(Unsupported):  # Metal pads only on the right
            padded_shape = (*outer_shape, left + length + right)
            return builder.emit("pad_ext", x, left, right, 0, 0, 0, 0, 0, 0, shape=padded_shape)

    def add_zeros(count: int) -> GgmlTensor:
        shape = (*outer_shape, count)
        return builder.add_leaf(None, shape, "f32", lambda _: np.zeros(shape, np.float32))

    parts = [x]
    if left:
        parts.insert(0, add_zeros(left))
    if right:
        parts.append(add_zeros(right))
    return builder.concatenate(parts, -1)


def _add_bias(builder: GgmlBuilder, y: GgmlTensor, bias: GgmlTensor | None) -> GgmlTensor:
    if bias is None:
        return y
    (channel_count,) = bias.shape
    row_count, length = y.shape
    batch = builder.reshape(y, row_count // channel_count, channel_count, length)
    return builder.emit("add", batch, builder.reshape(bias, channel_count, 1))
