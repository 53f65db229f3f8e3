"""Each op as ONNX nodes, using the primitives that exporters write and every provider implements.

A lowering takes the builder, the names of the node's inputs, and its attributes. It returns the name of
a tensor that it emitted, or a tuple of them.
"""

from collections.abc import Callable, Iterable
from math import prod, sqrt
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, ValueInfoProto, helper

from ttsconform.fixtures.ops.graph import Graph, Node
from ttsconform.fixtures.ops.schemas import get_row_range
from ttsconform.runners.lowering_table import get_lowering, map_outputs
from ttsconform.runners.ort.builder import OnnxBuilder, create_int64_array

OPSET_VERSION = 18
IR_VERSION = 8
ONNX_TYPES = {"f32": TensorProto.FLOAT, "f16": TensorProto.FLOAT16, "i32": TensorProto.INT32}


def _lower_linear(builder: OnnxBuilder, x: str, weight: str, *bias: str) -> str:
    rows = builder.reshape(x, -1, builder.input_shapes[0][-1])
    return builder.reshape_to_output(builder.emit("Gemm", rows, weight, *bias, transB=1))


def _lower_rms_norm(builder: OnnxBuilder, x: str, gain: str, *, eps: float) -> str:
    groups = builder.reshape(x, -1, *builder.input_shapes[1])
    mean_square = builder.emit("ReduceMean", builder.emit("Pow", groups, 2.0), create_int64_array(-1))
    rms = builder.emit("Sqrt", builder.emit("Add", mean_square, eps))
    normalized = builder.emit("Div", groups, rms)
    return builder.reshape_to_output(builder.emit("Mul", normalized, gain))


def _lower_layer_norm(builder: OnnxBuilder, x: str, gain: str, shift: str, *, eps: float) -> str:
    groups = builder.reshape(x, -1, *builder.input_shapes[1])
    normalized = builder.emit("LayerNormalization", groups, gain, shift, epsilon=float(eps))
    return builder.reshape_to_output(normalized)


def _lower_rope(builder: OnnxBuilder, x: str, positions: str, *, head_dim: int, theta: float) -> str:
    row_count = builder.input_shapes[0][0]
    half_dim = head_dim // 2
    frequencies = (float(theta) ** -(np.arange(half_dim) / half_dim)).astype(np.float32)
    angles = builder.emit(
        "Mul", builder.cast_to_column(positions, TensorProto.FLOAT), np.tile(frequencies, 2)
    )
    angles = builder.reshape(angles, row_count, 1, head_dim)
    heads = builder.reshape(x, row_count, -1, head_dim)
    negated_second_half = builder.emit("Neg", builder.slice_axis(heads, half_dim, head_dim, axis=2))
    first_half = builder.slice_axis(heads, 0, half_dim, axis=2)
    rotated = builder.emit("Concat", negated_second_half, first_half, axis=2)
    cosine_term = builder.emit("Mul", heads, builder.emit("Cos", angles))
    sine_term = builder.emit("Mul", rotated, builder.emit("Sin", angles))
    return builder.reshape_to_output(builder.emit("Add", cosine_term, sine_term))


def _lower_attention(
    builder: OnnxBuilder, q: str, k: str, v: str, positions: str, *, head_dim: int, window: int
) -> str:
    row_count = builder.input_shapes[0][0]
    key_count, kv_width = builder.input_shapes[1]
    kv_head_count = kv_width // head_dim
    query = builder.reshape(q, row_count, kv_head_count, -1, head_dim)
    query = builder.emit("Transpose", query, perm=[1, 2, 0, 3])
    key = builder.emit("Transpose", builder.reshape(k, key_count, kv_head_count, head_dim), perm=[1, 2, 0])
    value = builder.emit("Transpose", builder.reshape(v, key_count, kv_head_count, head_dim), perm=[1, 0, 2])
    # Query heads that share a key head become additional rows, so keys and values are not repeated.
    query = builder.reshape(query, kv_head_count, -1, head_dim)
    scores = builder.emit("Mul", builder.emit("MatMul", query, key), 1 / sqrt(head_dim))
    mask = _emit_attention_mask(builder, positions, key_count=key_count, window=window)
    scores = builder.emit("Add", builder.reshape(scores, -1, row_count, key_count), mask)
    probabilities = builder.reshape(builder.emit("Softmax", scores), kv_head_count, -1, key_count)
    heads = builder.reshape(builder.emit("MatMul", probabilities, value), -1, row_count, head_dim)
    return builder.reshape_to_output(builder.emit("Transpose", heads, perm=[1, 0, 2]))


def _emit_attention_mask(builder: OnnxBuilder, positions: str, *, key_count: int, window: int) -> str:
    """Emit a matrix with 0 for each key that a query attends to, and -inf for the others."""
    query_positions = builder.cast_to_column(positions, TensorProto.FLOAT)
    distance = builder.emit("Sub", query_positions, np.arange(key_count, dtype=np.float32))
    is_causal = builder.emit("Greater", distance, -1.0)
    is_in_window = builder.emit("Less", distance, float(window or np.inf))
    return builder.emit("Where", builder.emit("And", is_causal, is_in_window), 0.0, -np.inf)


def _lower_kv_write(builder: OnnxBuilder, cache: str, rows: str, positions: str) -> str:
    return builder.emit("ScatterND", cache, builder.cast_to_column(positions, TensorProto.INT64), rows)


def _lower_silu(builder: OnnxBuilder, x: str) -> str:
    return builder.emit("Mul", x, builder.emit("Sigmoid", x))


def _lower_gelu(builder: OnnxBuilder, x: str) -> str:
    erf = builder.emit("Erf", builder.emit("Div", x, sqrt(2)))
    doubled = builder.emit("Mul", x, builder.emit("Add", erf, 1.0))
    return builder.emit("Mul", doubled, 0.5)


def _lower_snake(builder: OnnxBuilder, x: str, frequency: str, gain: str) -> str:
    sine = builder.emit("Sin", builder.emit("Mul", x, builder.reshape(frequency, -1, 1)))
    periodic_term = builder.emit("Mul", builder.reshape(gain, -1, 1), builder.emit("Mul", sine, sine))
    return builder.emit("Add", x, periodic_term)


def _emit_convolution(builder: OnnxBuilder, op_type: str, x: str, *parameters: str, **attributes: Any) -> str:
    """Emit `op_type` on `x` with exactly one batch axis, as ONNX requires."""
    shape = builder.input_shapes[0]
    batch = builder.reshape(x, prod(shape[:-2]), *shape[-2:])
    return builder.reshape_to_output(builder.emit(op_type, batch, *parameters, **attributes))


def _lower_conv1d(
    builder: OnnxBuilder, *inputs: str, stride: int, dilation: int, groups: int, pad_left: int, pad_right: int
) -> str:
    return _emit_convolution(
        builder,
        "Conv",
        *inputs,
        strides=[stride],
        dilations=[dilation],
        group=groups,
        pads=[pad_left, pad_right],
    )


def _lower_conv_transpose1d(
    builder: OnnxBuilder, *inputs: str, stride: int, groups: int, trim_left: int, trim_right: int
) -> str:
    return _emit_convolution(
        builder, "ConvTranspose", *inputs, strides=[stride], group=groups, pads=[trim_left, trim_right]
    )


def _lower_transpose(builder: OnnxBuilder, x: str) -> str:
    rank = len(builder.output_shape)
    return builder.emit("Transpose", x, perm=[*range(rank - 2), rank - 1, rank - 2])


def _lower_slice(builder: OnnxBuilder, x: str, **attrs: int) -> str:
    rows = get_row_range(attrs, builder.input_shapes[0][0])
    return builder.slice_axis(x, rows.start, rows.stop, axis=0)


LOWERINGS: dict[str, Callable[..., str | tuple[str, ...]]] = {
    "embedding": lambda builder, weight, ids: builder.emit("Gather", weight, ids),
    "linear": _lower_linear,
    "rms_norm": _lower_rms_norm,
    "layer_norm": _lower_layer_norm,
    "rope": _lower_rope,
    "attention": _lower_attention,
    "kv_write": _lower_kv_write,
    "swiglu": lambda builder, gate, up: builder.emit("Mul", _lower_silu(builder, gate), up),
    "silu": _lower_silu,
    "gelu": _lower_gelu,
    "tanh": lambda builder, x: builder.emit("Tanh", x),
    "leaky_relu": lambda builder, x, *, slope: builder.emit("LeakyRelu", x, alpha=float(slope)),
    "clamp": lambda builder, x, *, low, high: builder.emit("Clip", x, low, high),
    "snake": _lower_snake,
    "add": lambda builder, a, b: builder.emit("Add", a, b),
    "mul": lambda builder, a, b: builder.emit("Mul", a, b),
    "scale": lambda builder, x, *, factor: builder.emit("Mul", x, factor),
    "conv1d": _lower_conv1d,
    "conv_transpose1d": _lower_conv_transpose1d,
    "transpose": _lower_transpose,
    "concat": lambda builder, a, b: builder.emit("Concat", a, b, axis=0),
    "slice": _lower_slice,
}


def build_onnx_model(graph: Graph) -> ModelProto:
    """Convert `graph` to an ONNX model, or raise Unsupported.

    The weights are external data, each in a file whose name is the weight's index.
    """
    builder = OnnxBuilder(graph)
    for node in graph.nodes:
        _lower_node(builder, graph, node)
    for index, (name, spec) in enumerate(graph.weights.items()):
        weight = TensorProto(
            name=name, data_type=ONNX_TYPES[spec.dtype], dims=spec.shape, data_location=TensorProto.EXTERNAL
        )
        weight.external_data.add(key="location", value=str(index))
        builder.initializers.append(weight)
    inputs = _build_value_infos(graph, graph.inputs)
    outputs = _build_value_infos(graph, graph.outputs)
    onnx_graph = helper.make_graph(builder.nodes, "ttsconform", inputs, outputs, builder.initializers)
    opset = helper.make_opsetid("", OPSET_VERSION)
    return helper.make_model(onnx_graph, opset_imports=[opset], ir_version=IR_VERSION)


def _lower_node(builder: OnnxBuilder, graph: Graph, node: Node) -> None:
    """Emit the ONNX nodes for `node`. With f16 weights, the op runs on f16 tensors between casts."""
    lowering = get_lowering(LOWERINGS, node, "ONNX Runtime")
    builder.begin_node(node)
    has_f16_weights = graph.get_weight_type(node) == "f16"
    inputs = []
    for name in node.inputs:
        needs_cast = has_f16_weights and graph.specs[name].dtype == "f32"
        inputs.append(builder.emit("Cast", name, to=TensorProto.FLOAT16) if needs_cast else name)
    results = map_outputs(node, lowering(builder, *inputs, **node.attrs))
    if has_f16_weights:
        results = {
            name: builder.emit("Cast", result, to=TensorProto.FLOAT) for name, result in results.items()
        }
    builder.end_node(results)


def _build_value_infos(graph: Graph, names: Iterable[str]) -> list[ValueInfoProto]:
    return [
        helper.make_tensor_value_info(name, ONNX_TYPES[graph.specs[name].dtype], graph.specs[name].shape)
        for name in names
    ]
