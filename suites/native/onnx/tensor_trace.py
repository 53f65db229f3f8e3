"""What a node sweep remembers of each tensor, in constant space."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto, helper

from ttsconform.fixtures.native.onnx.nodes import RANDOM_OPS, OnnxCall
from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.oracle.generic import is_float_tensor

SAMPLE_COUNT = 509  # a prime, so that the samples of a matrix do not share a column
# One rounding of a float input of these can change the output by a whole step, or accumulates.
AMPLIFYING_OPS = frozenset(
    """ArgMax ArgMin Ceil CumSum DynamicQuantizeLinear DynamicQuantizeLSTM DynamicQuantizeMatMul Equal Floor
    Greater GreaterOrEqual Less LessOrEqual Mod NonZero QuantizeLinear Round Sign TopK""".split()  # noqa: SIM905
)
FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE, TensorProto.BFLOAT16)
MAX_BENIGN_ANGLE = 256.0
MIN_BENIGN_DIVISOR = 1e-4  # as a fraction of the largest


class NonFiniteOrigin(NamedTuple):
    """The node that turned finite inputs into NaN or infinity."""

    node: NodeProto
    description: str
    is_nan: bool


class TensorSummary(NamedTuple):
    """The type and shape of a tensor, and evenly spaced elements of it."""

    element_type: int
    shape: tuple[int, ...]
    samples: Array


@dataclass
class TensorTrace:
    """The summaries of one run's tensors, in graph order."""

    summaries: dict[str, TensorSummary] = field(default_factory=dict)
    origins: dict[str, NonFiniteOrigin] = field(default_factory=dict)  # of each non-finite tensor
    amplified_names: dict[str, str] = field(default_factory=dict)  # the op that amplifies each one's error

    @property
    def element_types(self) -> dict[str, int]:
        """The ONNX element type of each tensor."""
        return {name: summary.element_type for name, summary in self.summaries.items()}

    def add_tensor(self, name: str, value: Array) -> None:
        """Remember the summary of one tensor."""
        indices = np.arange(SAMPLE_COUNT) * value.size // SAMPLE_COUNT
        samples = value.flat[indices] if value.size > SAMPLE_COUNT else value.flatten()
        self.summaries[name] = TensorSummary(
            helper.np_dtype_to_tensor_dtype(value.dtype), value.shape, samples
        )

    def add_call(self, call: OnnxCall, outputs: Mapping[str, Array]) -> None:
        """Remember the `outputs` of `call`, and whether it amplifies the errors of its inputs."""
        for name, value in outputs.items():
            self.add_tensor(name, value)
            if is_float_tensor(value) and not np.isfinite(value).all():
                self._add_origin(name, value, call)
        if call.op in RANDOM_OPS:
            self.amplified_names.update(dict.fromkeys(outputs, call.op))
        elif _is_amplifying(call):
            for name, value in call.values.items():
                if is_float_tensor(value) and name in self.summaries:
                    self.amplified_names.setdefault(name, call.op)

    def _add_origin(self, name: str, value: Array, call: OnnxCall) -> None:
        is_nan = bool(np.isnan(value).any())
        input_origins = [self.origins[input_name] for input_name in call.values if input_name in self.origins]
        if input_origins:
            self.origins[name] = max(input_origins, key=lambda origin: origin.is_nan)._replace(is_nan=is_nan)
            return
        is_non_finite = np.isnan(value) if is_nan else np.isinf(value)
        description = f"{is_non_finite.sum():,} of its {value.size:,} {value.dtype} values are "
        description += "NaN" if is_nan else "infinite"
        index = tuple(int(position) for position in np.unravel_index(is_non_finite.argmax(), value.shape))
        if call.inputs and all(np.shape(x) in (value.shape, (), (1,)) and x is not None for x in call.inputs):
            operands = ", ".join(
                f"{np.broadcast_to(x, value.shape or (1,))[index].item():.5g}" for x in call.inputs
            )
            description += f", as {call.op}({operands}) at index {list(index)}"
        self.origins[name] = NonFiniteOrigin(call.node, description, is_nan)


def _is_amplifying(call: OnnxCall) -> bool:
    if call.op == "Cast":
        return call.attrs["to"] not in FLOAT_TYPES
    if call.op in ("Sin", "Cos"):
        return bool(max(call.inputs[0].max(initial=0), -call.inputs[0].min(initial=0)) > MAX_BENIGN_ANGLE)
    if call.op == "Div" and call.inputs[1].size > 1:
        divisor = call.inputs[1]
        magnitudes = np.abs(divisor)
        return bool(divisor.min() <= 0 and magnitudes.min() < MIN_BENIGN_DIVISOR * magnitudes.max())
    return call.op in AMPLIFYING_OPS
