"""Translates executed ONNX nodes into our ops."""

from collections.abc import Set

import numpy as np

from ttsconform.fixtures.native.onnx.nodes import STANDARD_DOMAINS, OnnxCall
from ttsconform.fixtures.ops.encoding import Array
from ttsconform.golden.foreign.canonical_calls import (
    CanonicalCall,
    UnsupportedCallError,
    build_binary_call,
    build_call,
    build_clamp_call,
    build_convolution_call,
    build_linear_call,
    build_norm_call,
    build_unary_call,
    require_support,
)

FLOAT_DTYPES = (np.float32, np.float16)


def translate_onnx_call(call: OnnxCall, output: Array, constant_names: Set[str]) -> CanonicalCall:
    """Return `call`, which gave `output`, as one of our ops, or raise UnsupportedCallError."""
    require_support(call.node.domain in STANDARD_DOMAINS and output.dtype in FLOAT_DTYPES and output.size)
    attrs = call.attrs
    match call.op:
        case "Conv" | "ConvTranspose":
            return _translate_convolution(call, output)
        case "MatMul" | "Gemm":
            require_support(call.node.input[1] in constant_names, "by an activation")
            return _translate_linear(call)
        case "Gather" if call.node.input[0] in constant_names and call.inputs[0].ndim == 2:
            require_support(attrs.get("axis", 0) == 0)
            table = _get_input(call, 0)
            ids = call.inputs[1].ravel() % len(table)  # ONNX allows negative indices
            return build_call("embedding", table, ids.astype(np.int32))
        case "LayerNormalization":
            return _translate_norm(call, "layer_norm")
        case "RMSNormalization" | "SimplifiedLayerNormalization":
            return _translate_norm(call, "rms_norm")
        case "Add" | "Mul":
            return build_binary_call(call.op.lower(), _get_input(call, 0), _get_input(call, 1))
        case "Tanh" | "Gelu":
            require_support(attrs.get("approximate", "none") == "none", "approximate")
            return build_unary_call(call.op.lower(), _get_input(call, 0))
        case "Relu":
            return build_unary_call("leaky_relu", _get_input(call, 0), slope=0.0)
        case "LeakyRelu":
            return build_unary_call("leaky_relu", _get_input(call, 0), slope=attrs.get("alpha", 0.01))
        case "Clip":
            # The bounds are attributes before opset 11, and inputs since.
            low = attrs.get("min", _get_optional_scalar(call, 1))
            high = attrs.get("max", _get_optional_scalar(call, 2))
            return build_clamp_call(_get_input(call, 0), low, high)
    raise UnsupportedCallError


def _get_input(call: OnnxCall, index: int, *, transpose: bool = False) -> Array:
    values = call.inputs[index]
    return np.asarray(values.T if transpose else values, np.float32, order="C")


def _get_optional_input(call: OnnxCall, index: int) -> Array | None:
    return _get_input(call, index) if call.get_input(index) is not None else None


def _get_optional_scalar(call: OnnxCall, index: int) -> float | None:
    return float(call.inputs[index].item()) if call.get_input(index) is not None else None


def _translate_norm(call: OnnxCall, op: str) -> CanonicalCall:
    x = _get_input(call, 0)
    require_support(call.attrs.get("axis", -1) in (-1, x.ndim - 1), "over several axes")
    return build_norm_call(
        op,
        x,
        gain=_get_input(call, 1),
        shift=_get_optional_input(call, 2),
        eps=call.attrs.get("epsilon", 1e-5),
    )


def _translate_linear(call: OnnxCall) -> CanonicalCall:
    attrs = call.attrs
    require_support(call.inputs[1].ndim == 2, "by a weight that is no matrix")
    bias = _get_optional_input(call, 2)
    require_support(attrs.get("alpha", 1) == 1 and (bias is None or attrs.get("beta", 1) == 1), "scaled")
    x = _get_input(call, 0, transpose=bool(attrs.get("transA")))
    weight = _get_input(call, 1, transpose=not attrs.get("transB"))
    return build_linear_call(x, weight, bias)


def _translate_convolution(call: OnnxCall, output: Array) -> CanonicalCall:
    attrs = call.attrs
    x = _get_input(call, 0)
    weight = _get_input(call, 1)
    require_support(weight.ndim == 3, f"{weight.ndim - 2}-D")
    is_transposed = call.op == "ConvTranspose"
    (stride,) = attrs.get("strides", [1])
    (dilation,) = attrs.get("dilations", [1])
    (output_padding,) = attrs.get("output_padding", [0])
    pad_left, pad_right = attrs.get("pads", [0, 0])
    auto_pad = attrs.get("auto_pad", "NOTSET")
    if auto_pad.startswith("SAME") or "output_shape" in attrs:
        # The padding is implicit: derive it from the input and output lengths.
        strided_length = x.shape[2] if is_transposed else output.shape[2]
        full_length = output.shape[2] if is_transposed else x.shape[2]
        kernel_span = dilation * (weight.shape[2] - 1) + 1
        total_padding = max((strided_length - 1) * stride + kernel_span + output_padding - full_length, 0)
        pad_left = total_padding // 2 if auto_pad == "SAME_UPPER" else total_padding - total_padding // 2
        pad_right = total_padding - pad_left
    return build_convolution_call(
        x,
        weight,
        _get_optional_input(call, 2),
        is_transposed=is_transposed,
        stride=stride,
        dilation=dilation,
        groups=attrs.get("group", 1),
        padding=(pad_left, pad_right - output_padding),
    )
