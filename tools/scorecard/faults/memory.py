"""Faults that read stale or uninitialized memory."""

from typing import Any

import numpy as np

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.tools.scorecard import engine
from ttsconform.tools.scorecard.arithmetic import wrap_kernel
from ttsconform.tools.scorecard.variant import create_value_fault

VECTOR_WIDTH = 8


def _fill_remainder_with_nan(y: Array) -> Array:
    written_count = max(VECTOR_WIDTH, y.shape[-1] // VECTOR_WIDTH * VECTOR_WIDTH)
    y[..., written_count:] = np.nan
    return y


def _add_in_place(a: Array, b: Array) -> Array:
    a += b
    return a


def _average_with_finite_mask(scores: Array, v: Array) -> Any:
    return engine.compute_softmax_average(np.where(np.isfinite(scores), scores, np.float32(-12)), v)


FAULTS = (
    create_value_fault(
        "unwritten-tail",
        "leaky_relu",
        "the remainder after whole vectors of 8 is never written",
        wrap_kernel("leaky_relu", transform_output=_fill_remainder_with_nan),
    ),
    create_value_fault(
        "spent-input", "add", "it overwrites its input, so only the first run is correct", _add_in_place
    ),
    create_value_fault(
        "leaky-mask",
        "attention",
        "masked rows get a score of -12, so their contents affect the output",
        wrap_kernel("attention", average_values=_average_with_finite_mask),
    ),
    create_value_fault(
        "first-row-only",
        "kv_write",
        "of several rows, only the first is written",
        lambda cache, rows, positions: engine.run_kv_write(cache, rows[:1], positions[:1]),
    ),
)
