"""Alternative rounding and summation methods, and wrappers that apply them to the engine's kernels."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.precision import FORMATS, Contract
from ttsconform.tools.scorecard.engine import KERNELS, Kernel, round_to_f16

type Transform = Callable[[Array], Array]

INT8_BLOCK_SIZE = 32
F16_ACCUMULATION_CONTRACT = Contract("f16", "f16", "f16")
INT8_CONTRACT = Contract("f16", int8_block=INT8_BLOCK_SIZE)
TF32_BIT_MASK = np.uint32(0xFFFFE000)
TF32_HALF_ULP = np.uint32(0x1000)


def truncate_to_tf32(x: Array) -> Array:
    """Clear the mantissa bits that TF32 lacks."""
    return (x.view(np.uint32) & TF32_BIT_MASK).view(np.float32)


def round_to_tf32(x: Array) -> Array:
    """Round to the nearest TF32 value."""
    return truncate_to_tf32(x.view(np.uint32) + TF32_HALF_ULP)


def flush_denormals(x: Array) -> Array:
    """Replace denormal f32 values by zero."""
    return np.where(np.abs(x) < FORMATS["f32"].smallest_normal, 0, x)


def round_to_int8_blocks(x: Array, round_level: Transform = np.rint) -> Array:
    """Quantize to int8 blocks with f16 scales, and dequantize. `round_level` selects the integers."""
    blocks = x.reshape(-1, INT8_BLOCK_SIZE)
    scales = np.abs(blocks).max(axis=1, keepdims=True) / 127
    levels = round_level(blocks / np.where(scales == 0, 1, scales))
    return np.asarray(levels * round_to_f16(scales)).reshape(x.shape)


def multiply_in_steps(
    a: Array, b: Array, terms_per_step: int = 16, round_sum: Transform = np.asarray
) -> Array:
    """Multiply matrices as a matrix unit does: with one running sum per output, rounded after each step."""
    total = np.zeros((), np.float32)
    for start in range(0, a.shape[-1], terms_per_step):
        stop = start + terms_per_step
        total = round_sum(total + a[..., start:stop] @ b[..., start:stop, :])
    return total


def multiply_with_f16_accumulator(a: Array, b: Array, terms_per_step: int = 16) -> Array:
    """Multiply matrices with running sums in f16."""
    return multiply_in_steps(a, b, terms_per_step, round_sum=round_to_f16)


def compute_sequential_mean(rows: Array) -> Any:
    """Compute the mean over the last axis with one running sum, not a pairwise one."""
    return np.cumsum(rows, axis=-1)[..., -1:] / rows.shape[-1]


def compute_online_softmax_average(
    scores: Array, v: Array, round_values: Transform = np.asarray, keys_per_step: int = 8
) -> Any:
    """Average `v` as flash attention does, rescaling the partial sums whenever the maximum score rises."""
    max_score = np.full((*scores.shape[:-1], 1), np.finfo(np.float32).min)
    weight_sum = np.zeros((), np.float32)
    weighted_sum = np.zeros((), np.float32)
    for start in range(0, scores.shape[-1], keys_per_step):
        stop = start + keys_per_step
        step_scores = scores[..., start:stop]
        new_max_score = np.maximum(max_score, step_scores.max(axis=-1, keepdims=True))
        decay = np.exp(max_score - new_max_score)
        weights = np.exp(step_scores - new_max_score)
        max_score = new_max_score
        weight_sum = weight_sum * decay + weights.sum(axis=-1, keepdims=True)
        step_sum = round_values(weights) @ v[..., start:stop, :]
        weighted_sum = round_values(round_values(weighted_sum * decay) + step_sum)
    return weighted_sum / weight_sum


def wrap_kernel(
    op: str,
    *,
    transform_inputs: Transform = np.asarray,
    transform_output: Transform = np.asarray,
    input_count: int | None = None,
    **subroutines: Kernel,
) -> Kernel:
    """Return the kernel of `op` with transformed inputs and output, and with replaced `subroutines`.

    `transform_inputs` applies to the floating-point tensors among the first `input_count` (default: all).
    """

    def run_kernel(*inputs: Array, **attrs: float) -> Array:
        transformed_inputs = list(inputs)
        for index, tensor in enumerate(inputs[:input_count]):
            if tensor.dtype.kind == "f":
                transformed_inputs[index] = transform_inputs(tensor)
        return transform_output(KERNELS[op](*transformed_inputs, **attrs, **subroutines))

    return run_kernel


def wrap_kernel_in_f16(op: str, *, input_count: int | None = None, **subroutines: Kernel) -> Kernel:
    """Return the kernel of `op` with its output and first `input_count` inputs rounded to f16."""
    return wrap_kernel(
        op,
        transform_inputs=round_to_f16,
        transform_output=round_to_f16,
        input_count=input_count,
        **subroutines,
    )
