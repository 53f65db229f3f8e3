"""A framework's call expressed as one of our ops. The PyTorch and ONNX recorders share these builders."""

from typing import NamedTuple

import numpy as np

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.schemas import OPS, Attrs


class UnsupportedCallError(Exception):
    """No op schema matches the call. The message, if any, is a qualifier for the coverage report."""


class CanonicalCall(NamedTuple):
    """One of our ops, with the values of its inputs."""

    op: str
    inputs: list[Array]
    attrs: Attrs

    @property
    def inputs_by_role(self) -> dict[str, Array]:
        """The inputs, by their names in the op's schema."""
        return dict(zip(OPS[self.op].inputs, self.inputs, strict=False))


def require_support(condition: object, reason: str = "") -> None:
    """Raise UnsupportedCallError with `reason` unless `condition` is true."""
    if not condition:
        raise UnsupportedCallError(reason)


def build_call(op: str, *inputs: Array | None, **attrs: float) -> CanonicalCall:
    """Build a call of `op`, omitting optional inputs that are None."""
    return CanonicalCall(op, [values for values in inputs if values is not None], attrs)


def flatten_batch_axes(x: Array) -> Array:
    """Reshape `x` to a matrix, or to a batch of matrices with one batch axis."""
    batch = x.reshape(-1, *np.atleast_2d(x).shape[-2:])
    return batch[0] if len(batch) == 1 else batch


def build_linear_call(x: Array, weight: Array, bias: Array | None) -> CanonicalCall:
    """Build a `linear` call; `weight` is [output channels, input channels]."""
    return build_call("linear", flatten_batch_axes(x), weight, bias)


def build_unary_call(op: str, x: Array, **attrs: float) -> CanonicalCall:
    """Build a call of an element-wise op with one input."""
    require_support(x.size > 1, "of one value")
    return build_call(op, flatten_batch_axes(x), **attrs)


def build_binary_call(op: str, a: Array, b: Array) -> CanonicalCall:
    """Build an `add` or `mul` call, or a `scale` call for a product with a scalar."""
    if a.size < b.size:
        a, b = b, a  # both ops commute
    if b.size == 1:
        require_support(op == "mul", "of one value")
        return build_unary_call("scale", a, factor=float(b.item()))
    if np.broadcast(a, b).size == a.size == b.size:
        return build_call(op, flatten_batch_axes(a), flatten_batch_axes(b))
    require_support(b.size == b.shape[-1] == a.shape[-1], "broadcast")
    return build_call(op, flatten_batch_axes(a), b.ravel())


def build_clamp_call(x: Array, low: float | None, high: float | None) -> CanonicalCall:
    """Build a `clamp` call, which needs both bounds."""
    if low is None or high is None:
        raise UnsupportedCallError("on one side")
    return build_unary_call("clamp", x, low=float(low), high=float(high))


def build_norm_call(op: str, x: Array, gain: Array | None, shift: Array | None, eps: float) -> CanonicalCall:
    """Build a `layer_norm` or `rms_norm` call over the last axis, with default gain and shift if absent."""
    if gain is None:
        gain = np.ones(x.shape[-1], np.float32)
    if op == "layer_norm" and shift is None:
        shift = np.zeros_like(gain)
    return build_call(op, flatten_batch_axes(x), gain, shift, eps=eps)


def build_convolution_call(
    x: Array,
    weight: Array,
    bias: Array | None,
    *,
    is_transposed: bool,
    stride: int,
    dilation: int,
    groups: int,
    padding: tuple[int, int],
) -> CanonicalCall:
    """Build a `conv1d` or `conv_transpose1d` call.

    `padding` is (left, right), with a transposed convolution's output padding subtracted from the right.
    """
    left, right = padding
    if is_transposed:
        require_support(dilation == 1, "dilated")
        require_support(min(padding) >= 0, "output padding beyond the padding")
        op = "conv_transpose1d"
        attrs = {"stride": stride, "groups": groups, "trim_left": left, "trim_right": right}
    else:
        op = "conv1d"
        attrs = {
            "stride": stride,
            "dilation": dilation,
            "groups": groups,
            "pad_left": left,
            "pad_right": right,
        }
    return build_call(op, flatten_batch_axes(x), weight, bias, **attrs)
