"""Mild faults in engines that declare several arithmetics, of which a probe must detect the one in use."""

import numpy as np

from ttsconform.fixtures.ops.precision import Contract
from ttsconform.tools.scorecard.arithmetic import multiply_with_f16_accumulator, round_to_tf32, wrap_kernel
from ttsconform.tools.scorecard.engine import round_to_f16
from ttsconform.tools.scorecard.variant import create_value_fault

F32_OR_F16_OPERANDS = (Contract(), Contract("f16"))
F32_OR_TRANSFORMS = (Contract(), Contract(transforms=True))

FAULTS = (
    create_value_fault(
        "probed-gain",
        "linear",
        "an f32 kernel is 0.01% too loud, which the declared f16 operands would excuse",
        wrap_kernel("linear", transform_output=lambda y: y * np.float32(1.0001)),
        contract=F32_OR_F16_OPERANDS,
    ),
    create_value_fault(
        "probed-f16-sums",
        "linear",
        "sums are accumulated in f16, and only f16 operands are declared",
        wrap_kernel("linear", matmul=lambda a, b: multiply_with_f16_accumulator(a, b, terms_per_step=1)),
        contract=F32_OR_F16_OPERANDS,
    ),
    create_value_fault(
        "probed-tf32",
        "conv1d",
        "operands are rounded to TF32, which no declared arithmetic allows",
        wrap_kernel("conv1d", transform_inputs=round_to_tf32, input_count=2),
        contract=F32_OR_TRANSFORMS,
    ),
    create_value_fault(
        "probed-f16",
        "conv_transpose1d",
        "operands are rounded to f16, which no declared arithmetic allows",
        wrap_kernel("conv_transpose1d", transform_inputs=round_to_f16, input_count=2),
        contract=F32_OR_TRANSFORMS,
    ),
)
