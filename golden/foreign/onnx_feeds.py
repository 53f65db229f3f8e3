"""Converts a user's inputs to the types that an ONNX model declares."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

from ttsconform.fixtures.errors import InputError
from ttsconform.fixtures.ops.encoding import Array


def convert_feed(model: onnx.ModelProto, inputs: Mapping[str, Any]) -> dict[str, Array]:
    """Convert `inputs` to the declared types. Raise InputError for a wrong name, value or shape."""
    tensor_types = {value.name: value.type.tensor_type for value in model.graph.input}
    optional_names = {tensor.name for tensor in model.graph.initializer}
    required_names = [name for name in tensor_types if name not in optional_names]
    if not set(required_names) <= set(inputs) <= set(tensor_types):
        raise InputError(f"the model takes the inputs {required_names}, and was given {list(inputs)}")
    feed = {}
    for name, values in inputs.items():
        tensor_type = tensor_types[name]
        try:
            feed[name] = _convert_values(values, onnx.helper.tensor_dtype_to_np_dtype(tensor_type.elem_type))
        except (ValueError, TypeError, KeyError) as error:
            raise InputError(f"the input {name!r} is not a tensor of the model's type: {error}") from error
        if tensor_type.HasField("shape"):
            _check_input_shape(name, list(feed[name].shape), tensor_type.shape)
    return feed


def _convert_values(values: Any, dtype: np.dtype[Any]) -> Array:
    """Raise ValueError unless `dtype` holds every value: an integer exactly, a float within its range."""
    given = np.asarray(values)
    if given.dtype.kind not in "biuf":
        raise ValueError(f"expected numbers in the range of {dtype}")
    with np.errstate(all="ignore"):
        converted = given.astype(dtype)
    is_valid = np.isfinite(converted) if dtype.kind == "f" else converted == given
    if dtype.kind == "f":
        is_valid |= np.isinf(given)  # a mask may hold infinities
    if not is_valid.all():
        raise ValueError(f"{given[~is_valid].flat[0]} is not a value of {dtype}")
    return converted


def _check_input_shape(name: str, actual_shape: list[int], declared_shape: onnx.TensorShapeProto) -> None:
    expected_shape = [axis.dim_value if axis.dim_value > 0 else "any" for axis in declared_shape.dim]
    is_compatible = len(expected_shape) == len(actual_shape) and all(
        expected in ("any", actual) for expected, actual in zip(expected_shape, actual_shape, strict=True)
    )
    if not is_compatible:
        raise InputError(
            f"the input {name!r} has the shape {actual_shape}, and the model takes {expected_shape}"
        )
