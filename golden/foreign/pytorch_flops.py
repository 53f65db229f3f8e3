"""Counts the FLOPs of any ATen call, by the convention in `coverage.py`.

`torch.utils.flop_counter` has formulas for matrix products and convolutions. It has none for composite ops
that are counted undecomposed, for recurrent layers, FFTs or element-wise ops.
"""

import re
from math import log2, prod
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

RECURRENT_OPS = ("lstm", "gru", "rnn_tanh", "rnn_relu")
# Composite ops that decompose into a vendor's opaque kernels.
UNDECOMPOSED_OPS = (*RECURRENT_OPS, "scaled_dot_product_attention")
DATA_MOVEMENT_PATTERN = re.compile(
    r"(copy|clone|cat|stack|roll|flip|repeat|gather|scatter|embedding|pad(_nd|\dd)|view|tri[lu]|fill|zero)$"
    r"|^(new_|index|empty|zeros|ones|full|arange|lift|scalar_tensor|_local_scalar|nonzero|masked_select)"
)
# Products that have no formula here, such as those of quantized weights.
UNKNOWN_FLOP_PATTERN = re.compile(
    r"mm(_|$)|matmul|linear$|conv(?!ert)|rnn|lstm|attention|transformer|linalg|cdist"
)


def get_op_name(func: Any) -> str:
    """Return an operator's name, which is the same for its in-place variant."""
    return str(func._schema.name).removeprefix("aten::").removesuffix("_")


def count_aten_flops(func: Any, arguments: dict[str, Any], output: Any) -> int | None:
    """Return the FLOPs of a call, or None if they are unknown. `arguments` is in schema order."""
    op_name = get_op_name(func)
    output_size = _count_elements(output)
    match op_name:
        case "mm" | "bmm" | "addmm" | "baddbmm" | "convolution":
            formula = flop_registry[getattr(torch.ops.aten, op_name)]
            return int(formula(*arguments.values(), out_val=output))
        case "linear":
            return 2 * output_size * int(arguments["weight"].shape[-1])
        case "mv" | "dot" | "_int_mm":
            return 2 * output_size * int(arguments["self"].shape[-1])
        case "addmv":
            return 2 * output_size * int(arguments["mat"].shape[-1])
        case "scaled_dot_product_attention":
            key_count = int(arguments["key"].shape[-2])
            return 2 * (_count_elements(arguments["query"]) + output_size) * key_count
        case _ if op_name in RECURRENT_OPS:
            sequence = arguments["input"] if "input" in arguments else arguments["data"]  # packed, if "data"
            weight_size = sum(_count_elements(weight) for weight in arguments["params"] if weight.ndim == 2)
            return 2 * prod(sequence.shape[:-1]) * weight_size
        case "_fft_r2c" | "_fft_c2r" | "_fft_c2c":
            transform_size = prod(output.shape[axis] for axis in arguments["dim"])
            return int(5 * output_size * log2(max(transform_size, 2)))
    is_custom_op = "::" in op_name
    if is_custom_op or UNKNOWN_FLOP_PATTERN.search(op_name):
        return None
    if func.is_view or DATA_MOVEMENT_PATTERN.search(op_name):
        return 0
    return max(_count_elements(value) for value in (output, *arguments.values()))


def _count_elements(value: Any) -> int:
    return value.numel() if isinstance(value, Tensor) else 0
