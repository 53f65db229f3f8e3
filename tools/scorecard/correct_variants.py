"""Correct engine variants. Each uses a technique of real engines, and declares it in its contract."""

from functools import partial

import numpy as np

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.precision import Contract
from ttsconform.fixtures.ops.schemas import MATRIX_PRODUCTS
from ttsconform.tools.scorecard.arithmetic import (
    F16_ACCUMULATION_CONTRACT,
    INT8_CONTRACT,
    Transform,
    compute_online_softmax_average,
    compute_sequential_mean,
    flush_denormals,
    multiply_in_steps,
    multiply_with_f16_accumulator,
    round_to_int8_blocks,
    round_to_tf32,
    truncate_to_tf32,
    wrap_kernel,
    wrap_kernel_in_f16,
)
from ttsconform.tools.scorecard.engine import KERNELS, Kernel, round_to_bf16, round_to_f16
from ttsconform.tools.scorecard.transform_convolution import run_fft_conv1d, run_winograd_conv1d
from ttsconform.tools.scorecard.variant import EngineVariant

VULKAN_TRIG_ERROR = 2.0**-11


def _compute_fma(a: Array, b: Array, c: Array) -> Array:
    return np.asarray(a.astype(np.float64) * b + c, np.float32)


def _run_snake_with_fma(x: Array, frequency: Array, gain: Array) -> Array:
    sine = np.sin(x * frequency[:, None])
    return _compute_fma(gain[:, None] * sine, sine, x)


def _run_rope_with_fma(x: Array, positions: Array, *, head_dim: int, theta: float) -> Array:
    """Run `rope` with frequencies from repeated multiplication, as ggml does."""
    frequency_ratios = np.full(head_dim // 2, theta ** (-2 / head_dim), np.float32)
    frequency_ratios[0] = 1
    angles = positions.astype(np.float32)[:, None, None] * np.tile(np.cumprod(frequency_ratios), 2)
    heads = x.reshape(len(x), -1, head_dim)
    first_half, second_half = np.split(heads, 2, axis=-1)
    sine_terms = np.concatenate([-second_half, first_half], axis=-1) * np.sin(angles)
    return _compute_fma(heads, np.cos(angles), sine_terms).reshape(x.shape)


def _add_trig_error(function: Kernel) -> Kernel:
    """Add a smooth error, like that of a short polynomial, of nearly the size that Vulkan allows."""
    return lambda angles: function(angles) + 0.98 * VULKAN_TRIG_ERROR * np.cos(7 * angles)


def _run_linear_by_shape(x: Array, weight: Array, *bias: Array) -> Array:
    if x.size // x.shape[-1] >= 5:
        x = round_to_tf32(x)
        weight = round_to_tf32(weight)
    return np.asarray(KERNELS["linear"](x, weight, *bias))


def _create_rounded_operand_kernels(round_operand: Transform) -> dict[str, Kernel]:
    kernels = {op: wrap_kernel(op, transform_inputs=round_operand, input_count=2) for op in MATRIX_PRODUCTS}
    kernels["attention"] = wrap_kernel("attention", transform_inputs=round_operand)
    return kernels


def _create_sequential_sum_kernels() -> dict[str, Kernel]:
    matmul = partial(multiply_in_steps, terms_per_step=32)
    kernels = {op: wrap_kernel(op, matmul=matmul) for op in MATRIX_PRODUCTS}
    for op in ("rms_norm", "layer_norm"):
        kernels[op] = wrap_kernel(op, average_squares=compute_sequential_mean)
    return kernels


PLAIN_VARIANT = EngineVariant("plain", "the unmodified engine", KERNELS)
CORRECT_VARIANTS = (
    PLAIN_VARIANT,
    EngineVariant("running-sums", "one running sum for each output", _create_sequential_sum_kernels()),
    EngineVariant(
        "online-softmax",
        "flash attention",
        {"attention": wrap_kernel("attention", average_values=compute_online_softmax_average)},
    ),
    EngineVariant("fma", "fused multiply-adds", {"snake": _run_snake_with_fma, "rope": _run_rope_with_fma}),
    EngineVariant(
        "flushed-denormals",
        "denormal inputs and results become zero",
        {
            op: wrap_kernel(op, transform_inputs=flush_denormals, transform_output=flush_denormals)
            for op in ("silu", "swiglu", "gelu", "mul", "attention")
        },
    ),
    EngineVariant(
        "fft", "convolution by FFT", {"conv1d": run_fft_conv1d}, contract=Contract(transforms=True)
    ),
    EngineVariant(
        "winograd",
        "convolution by Winograd's F(2, 3)",
        {"conv1d": run_winograd_conv1d},
        contract=Contract(transforms=True),
    ),
    EngineVariant(
        "loose-sine",
        "sin and cos as inaccurate as Vulkan allows",
        {
            "snake": wrap_kernel("snake", sin=_add_trig_error(np.sin)),
            "rope": wrap_kernel("rope", sin=_add_trig_error(np.sin), cos=_add_trig_error(np.cos)),
        },
        contract=Contract(trig_error=VULKAN_TRIG_ERROR),
    ),
    EngineVariant(
        "tf32-rounded",
        "TF32 operands",
        _create_rounded_operand_kernels(round_to_tf32),
        contract=Contract("tf32"),
    ),
    EngineVariant(
        "tf32-truncated",
        "TF32 operands, truncated and not rounded",
        _create_rounded_operand_kernels(truncate_to_tf32),
        contract=Contract("tf32"),
    ),
    EngineVariant(
        "tf32-by-shape",
        "TF32 operands from 5 rows on, which a probe must detect",
        {"linear": _run_linear_by_shape},
        contract=(Contract(), Contract("tf32")),
    ),
    EngineVariant(
        "bf16-tensors",
        "every op's inputs and output are bf16",
        {
            op: wrap_kernel(op, transform_inputs=round_to_bf16, transform_output=round_to_bf16)
            for op in KERNELS
        },
        contract=Contract("bf16", output="bf16"),
    ),
    EngineVariant(
        "f16-tensors",
        "f16 weights and tensors, with f32 sums",
        {op: wrap_kernel_in_f16(op, input_count=1) for op in (*MATRIX_PRODUCTS, "embedding")},
        contract=Contract("f16", output="f16"),
        weight_type="f16",
    ),
    EngineVariant(
        "f16-sums",
        "f16 weights, tensors and sums",
        {
            op: wrap_kernel_in_f16(op, input_count=1, matmul=multiply_with_f16_accumulator)
            for op in MATRIX_PRODUCTS
        },
        contract=F16_ACCUMULATION_CONTRACT,
        weight_type="f16",
    ),
    EngineVariant(
        "f16-flash-attention",
        "flash attention that accumulates in f16",
        {
            "attention": wrap_kernel_in_f16(
                "attention", average_values=partial(compute_online_softmax_average, round_values=round_to_f16)
            )
        },
        contract=F16_ACCUMULATION_CONTRACT,
    ),
    EngineVariant(
        "int8-activations",
        "Q8_0 weights times activations in int8 blocks",
        {"linear": wrap_kernel("linear", transform_inputs=round_to_int8_blocks, input_count=1)},
        contract=INT8_CONTRACT,
        weight_type="q8_0",
    ),
)
