"""Translates PyTorch's ATen calls into our ops. Arguments have their names from ATen's schemas."""

from math import isclose
from typing import Any

import numpy as np
import torch
from torch import Tensor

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

FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
MASK_THRESHOLD = -1e4  # an additive mask hides a key with a value at or below this


class AtenTranslator:
    """Translates the calls of one model, whose parameters it distinguishes from activations."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._parameter_addresses = {_get_storage_address(tensor) for tensor in model.parameters()} - {0}

    def convert_tensor(self, tensor: Tensor | float) -> Array:
        """Return a tensor or scalar as an array: a copy, except for a parameter, which no call overwrites."""
        if not isinstance(tensor, Tensor):
            require_support(isinstance(tensor, int | float))
            return np.array(tensor)
        require_support(tensor.dtype in FLOAT_DTYPES and tensor.numel() and _get_storage_address(tensor))
        must_copy = not self._is_parameter(tensor)
        return tensor.detach().to("cpu", torch.float32, copy=must_copy).contiguous().numpy()

    def translate_call(self, op_name: str, arguments: dict[str, Any]) -> CanonicalCall:
        """Return the call as one of our ops, or raise UnsupportedCallError."""
        match op_name:
            case "linear":
                return build_linear_call(*self._convert_layer_arguments(arguments))
            case "mm" | "addmm":
                return self._translate_matrix_product(op_name, arguments)
            case "convolution":
                return self._translate_convolution(arguments)
            case "embedding":
                ids = arguments["indices"].flatten().to("cpu", torch.int32, copy=True).numpy()
                return build_call("embedding", self._convert_required(arguments["weight"]), ids)
            case "layer_norm" | "rms_norm":
                return self._translate_norm(op_name, arguments)
            case "scaled_dot_product_attention":
                return self._translate_attention(arguments)
            case "add" | "mul":
                require_support(arguments.get("alpha", 1) == 1, "scaled")
                x = self._convert_required(arguments["self"])
                return build_binary_call(op_name, x, self.convert_tensor(arguments["other"]))
            case "silu" | "gelu" | "tanh":
                require_support(arguments.get("approximate", "none") == "none", "approximate")
                return build_unary_call(op_name, self._convert_required(arguments["self"]))
            case "relu" | "leaky_relu":
                slope = float(arguments.get("negative_slope", 0))
                return build_unary_call("leaky_relu", self._convert_required(arguments["self"]), slope=slope)
            case "clamp":
                low = arguments["min"]
                high = arguments["max"]
                require_support(not isinstance(low, Tensor) and not isinstance(high, Tensor), "by tensors")
                return build_clamp_call(self._convert_required(arguments["self"]), low, high)
        raise UnsupportedCallError

    def _is_parameter(self, tensor: Tensor) -> bool:
        return _get_storage_address(tensor) in self._parameter_addresses

    def _convert_required(self, argument: Any) -> Array:
        require_support(isinstance(argument, Tensor))
        return self.convert_tensor(argument)

    def _convert_optional(self, argument: Any) -> Array | None:
        return None if argument is None else self._convert_required(argument)

    def _convert_layer_arguments(self, arguments: dict[str, Any]) -> tuple[Array, Array, Array | None]:
        return (
            self._convert_required(arguments["input"]),
            self._convert_required(arguments["weight"]),
            self._convert_optional(arguments.get("bias")),
        )

    def _translate_matrix_product(self, op_name: str, arguments: dict[str, Any]) -> CanonicalCall:
        require_support(self._is_parameter(arguments["mat2"]), "by an activation")
        require_support(arguments.get("alpha", 1) == arguments.get("beta", 1) == 1, "scaled")
        if op_name == "addmm":
            x = self._convert_required(arguments["mat1"])
            bias = self._convert_required(arguments["self"])
        else:
            x = self._convert_required(arguments["self"])
            bias = None
        return build_call("linear", x, self.convert_tensor(arguments["mat2"].T), bias)

    def _translate_convolution(self, arguments: dict[str, Any]) -> CanonicalCall:
        spatial_axis_count = arguments["weight"].ndim - 2
        require_support(spatial_axis_count == 1, f"{spatial_axis_count}-D")
        (stride,) = arguments["stride"]
        (dilation,) = arguments["dilation"]
        (padding,) = arguments["padding"]
        return build_convolution_call(
            *self._convert_layer_arguments(arguments),
            is_transposed=arguments["transposed"],
            stride=stride,
            dilation=dilation,
            groups=arguments["groups"],
            padding=(padding, padding - arguments["output_padding"][0]),
        )

    def _translate_norm(self, op_name: str, arguments: dict[str, Any]) -> CanonicalCall:
        require_support(len(arguments["normalized_shape"]) == 1, "over several axes")
        eps = arguments["eps"]
        return build_norm_call(
            op_name,
            self._convert_required(arguments["input"]),
            gain=self._convert_optional(arguments.get("weight")),
            shift=self._convert_optional(arguments.get("bias")),
            eps=torch.finfo(torch.float32).eps if eps is None else eps,
        )

    def _translate_attention(self, arguments: dict[str, Any]) -> CanonicalCall:
        query = arguments["query"]
        key = arguments["key"]
        value = arguments["value"]
        require_support(
            query.ndim == key.ndim == 4 and len(query) == len(key) == 1 and key.shape == value.shape,
            "batched",
        )
        require_support(not arguments["dropout_p"], "with dropout")
        row_count, head_dim = query.shape[2:]
        default_scale = head_dim**-0.5
        scale = arguments["scale"] or default_scale
        require_support(isclose(scale, default_scale, rel_tol=1e-6), "scaled otherwise")
        visibility = _build_visibility_mask(arguments, row_count, key_count=key.shape[2])
        positions, window = _infer_causal_window(visibility)
        # [1, heads, rows, head_dim] becomes [rows, heads * head_dim].
        matrices = [self.convert_tensor(x[0].transpose(0, 1).flatten(1)) for x in (query, key, value)]
        return build_call("attention", *matrices, positions, head_dim=head_dim, window=window)


def _build_visibility_mask(arguments: dict[str, Any], row_count: int, key_count: int) -> Array:
    """Return a boolean array [..., rows, keys] that is true where a query row attends to a key."""
    visibility: Array = np.ones((row_count, key_count), bool)
    if arguments["is_causal"]:
        visibility = np.tril(visibility)
    mask = arguments["attn_mask"]
    if mask is None:
        return visibility
    if mask.dtype != torch.bool:
        require_support(((mask == 0) | (mask <= MASK_THRESHOLD)).all(), "with a bias")
        mask = mask == 0
    return np.asarray(visibility & mask.cpu().numpy())


def _infer_causal_window(visibility: Array) -> tuple[Array, int]:
    """Return the query positions and the window (0 for none) that give `visibility`, if it is causal."""
    row_count, key_count = visibility.shape[-2:]
    first_head = visibility.reshape(-1, row_count, key_count)[0]
    first_position = key_count - 1 - first_head[0, ::-1].argmax()  # the last key that row 0 attends to
    positions = first_position + np.arange(row_count)
    window = 0 if first_head[-1, 0] else int(first_head[-1].sum())
    distances = positions[:, None] - np.arange(key_count)
    causal_visibility = (distances >= 0) & (distances < (window or key_count))
    require_support(positions[-1] < key_count and (visibility == causal_visibility).all(), "not causal")
    return positions.astype(np.int32), window


def _get_storage_address(tensor: Tensor) -> int:
    """Return the address of a tensor's storage, or 0 for a meta, sparse, nested or wrapped tensor."""
    is_dense = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return tensor.untyped_storage().data_ptr() if is_dense and not tensor.is_nested else 0
