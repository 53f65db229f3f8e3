"""Faults that the wide error bound of an f16 or a quantized contract could mask."""

from functools import partial
from typing import Any

import numpy as np

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.precision import Contract
from ttsconform.tools.scorecard.arithmetic import (
    F16_ACCUMULATION_CONTRACT,
    INT8_CONTRACT,
    compute_online_softmax_average,
    multiply_with_f16_accumulator,
    round_to_int8_blocks,
    wrap_kernel,
    wrap_kernel_in_f16,
)
from ttsconform.tools.scorecard.engine import Kernel, round_to_bf16, round_to_f16
from ttsconform.tools.scorecard.variant import create_value_fault

LONG_SUM_TERM_COUNT = 1024  # in a shorter sum, one missing term exceeds the bound of any contract


def _multiply_without_last_term(a: Array, b: Array, matmul: Kernel = multiply_with_f16_accumulator) -> Any:
    if a.shape[-1] > LONG_SUM_TERM_COUNT:
        return matmul(a[..., :-1], b[..., :-1, :])
    return matmul(a, b)


def _gather_with_f16_indices(y: Array) -> Array:
    length = y.shape[-1]
    indices = round_to_f16(np.arange(length)).clip(0, length - 1).astype(int)
    return round_to_f16(y[..., indices])


def _average_without_first_key(scores: Array, v: Array) -> Any:
    visible_key_counts = np.isfinite(scores).sum(axis=-1)
    scores[..., 0] = np.where(visible_key_counts > 128, -np.inf, scores[..., 0])
    return compute_online_softmax_average(scores, v, round_values=round_to_f16)


def _round_to_unsigned_blocks(x: Array) -> Array:
    return round_to_int8_blocks(x, round_level=lambda levels: np.rint(levels) % 256)


def _shrink_last_block(rows: Array) -> Array:
    rows[:, -32:] *= np.float32(127 / 128)
    return rows


FAULTS = (
    create_value_fault(
        "f16-dropped-term",
        "linear",
        "under f16 sums, a long sum loses its last term",
        wrap_kernel_in_f16("linear", input_count=1, matmul=_multiply_without_last_term),
        contract=F16_ACCUMULATION_CONTRACT,
        weight_type="f16",
    ),
    create_value_fault(
        "f16-dropped-tap",
        "conv1d",
        "under f16 sums, a long sum loses one tap of one channel",
        wrap_kernel_in_f16("conv1d", input_count=1, matmul=_multiply_without_last_term),
        contract=F16_ACCUMULATION_CONTRACT,
        weight_type="f16",
    ),
    create_value_fault(
        "f16-dropped-key",
        "attention",
        "under f16 sums, a query with over 128 visible keys loses the first",
        wrap_kernel_in_f16("attention", average_values=_average_without_first_key),
        contract=F16_ACCUMULATION_CONTRACT,
    ),
    create_value_fault(
        "f16-index",
        "conv_transpose1d",
        "the f16 kernel computes its indices in f16",
        wrap_kernel(
            "conv_transpose1d",
            transform_inputs=round_to_f16,
            transform_output=_gather_with_f16_indices,
            input_count=1,
        ),
        contract=Contract("f16", output="f16"),
        weight_type="f16",
    ),
    create_value_fault(
        "f16-activation-overflow",
        "linear",
        "f32 activations are cast to the weights' f16, whatever their magnitude",
        wrap_kernel("linear", transform_inputs=round_to_f16, input_count=1),
        contract=Contract("f16"),
        weight_type="f16",
    ),
    create_value_fault(
        "bf16-for-f16",
        "linear",
        "activations are rounded to bf16 where f16 is declared",
        wrap_kernel("linear", transform_inputs=round_to_bf16, input_count=1),
        contract=Contract("f16"),
        weight_type="f16",
    ),
    create_value_fault(
        "int8-dropped-term",
        "linear",
        "under int8 activations, a long sum loses its last term",
        wrap_kernel(
            "linear",
            transform_inputs=round_to_int8_blocks,
            input_count=1,
            matmul=partial(_multiply_without_last_term, matmul=np.matmul),
        ),
        contract=INT8_CONTRACT,
        weight_type="q8_0",
    ),
    create_value_fault(
        "int8-unsigned",
        "linear",
        "the integer dot product reads its activations as unsigned",
        wrap_kernel("linear", transform_inputs=_round_to_unsigned_blocks, input_count=1),
        contract=INT8_CONTRACT,
        weight_type="q8_0",
    ),
    create_value_fault(
        "int8-floor",
        "linear",
        "activations are rounded down to int8, not to the nearest",
        wrap_kernel(
            "linear", transform_inputs=partial(round_to_int8_blocks, round_level=np.floor), input_count=1
        ),
        contract=INT8_CONTRACT,
        weight_type="q8_0",
    ),
    create_value_fault(
        "q8-block-scale",
        "embedding",
        "the last block of a row is scaled by 127 / 128",
        wrap_kernel("embedding", transform_output=_shrink_last_block),
        weight_type="q8_0",
    ),
)
