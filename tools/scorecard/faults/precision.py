"""Faults that use less precision or range than the f32 that their contract declares."""

from typing import Any

import numpy as np

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.tools.scorecard import engine
from ttsconform.tools.scorecard.arithmetic import multiply_with_f16_accumulator, round_to_tf32, wrap_kernel
from ttsconform.tools.scorecard.engine import round_to_bf16, round_to_f16
from ttsconform.tools.scorecard.variant import create_value_fault

F16_MAX = 65504


def _average_with_f16_overflow(squares: Array) -> Any:
    return engine.compute_row_mean(np.where(squares > F16_MAX, np.inf, squares))


FAULTS = (
    create_value_fault(
        "f16-accumulator",
        "linear",
        "sums are accumulated in f16",
        wrap_kernel("linear", matmul=multiply_with_f16_accumulator),
    ),
    create_value_fault(
        "silent-tf32",
        "conv1d",
        "operands are rounded to TF32",
        wrap_kernel("conv1d", transform_inputs=round_to_tf32, input_count=2),
    ),
    create_value_fault(
        "bf16-variance",
        "rms_norm",
        "the mean square is rounded to bf16",
        wrap_kernel(
            "rms_norm", average_squares=lambda squares: round_to_bf16(engine.compute_row_mean(squares))
        ),
    ),
    create_value_fault(
        "bf16-rope-tables",
        "rope",
        "the sine and cosine tables are bf16",
        wrap_kernel(
            "rope",
            sin=lambda angles: round_to_bf16(np.sin(angles)),
            cos=lambda angles: round_to_bf16(np.cos(angles)),
        ),
    ),
    create_value_fault(
        "f16-positions",
        "rope",
        "positions are cast to f16, which is exact only up to 2,048",
        lambda x, positions, **attrs: engine.run_rope(x, round_to_f16(positions), **attrs),
    ),
    create_value_fault(
        "variance-overflow",
        "layer_norm",
        "squares beyond f16's range become infinite, and the output stays finite",
        wrap_kernel("layer_norm", average_squares=_average_with_f16_overflow),
    ),
    create_value_fault(
        "f16-cache",
        "kv_write",
        "rows are stored as f16",
        lambda cache, rows, positions: engine.run_kv_write(cache, round_to_f16(rows), positions),
    ),
    create_value_fault(
        "silu-table",
        "silu",
        "the sigmoid comes from a table indexed by an f16",
        lambda x: x / (1 + np.exp(-round_to_f16(x))),
    ),
    create_value_fault(
        "f16-gate", "swiglu", "the gate is f16", lambda gate, up: round_to_f16(engine.run_silu(gate)) * up
    ),
    create_value_fault(
        "f16-layer-scale", "mul", "the second operand is f16", lambda a, b: a * round_to_f16(b)
    ),
)
