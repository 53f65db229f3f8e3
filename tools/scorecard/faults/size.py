"""Faults that appear only on large tensors."""

import numpy as np

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.suites.cases.probes import GRID_LIMIT
from ttsconform.tools.scorecard.arithmetic import wrap_kernel
from ttsconform.tools.scorecard.variant import create_value_fault


def _corrupt_one_in_a_million(y: Array) -> Array:
    y.flat[777_777::1_000_000] *= np.float32(1.01)
    return y


def _clear_past_grid_limit(y: Array) -> Array:
    y[..., GRID_LIMIT:] = 0
    return y


def _wrap_row_indices(y: Array) -> Array:
    return y[np.arange(len(y)) % (GRID_LIMIT + 1)]


FAULTS = (
    create_value_fault(
        "one-sum-in-a-million",
        "add",
        "one element in a million has an error of 1%",
        wrap_kernel("add", transform_output=_corrupt_one_in_a_million),
    ),
    create_value_fault(
        "one-product-in-a-million",
        "linear",
        "one element in a million has an error of 1%",
        wrap_kernel("linear", transform_output=_corrupt_one_in_a_million),
    ),
    create_value_fault(
        "grid-limit",
        "conv_transpose1d",
        "samples past 65,535 are never computed",
        wrap_kernel("conv_transpose1d", transform_output=_clear_past_grid_limit),
    ),
    create_value_fault(
        "16-bit-rows",
        "transpose",
        "the row index has 16 bits",
        wrap_kernel("transpose", transform_output=_wrap_row_indices),
    ),
)
