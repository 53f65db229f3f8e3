"""Each op as the ggml calls that TTS engines and llama.cpp make for it.

A lowering takes the builder, the node's operands and its attributes. It returns a tensor, or a tuple of them.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import prod

from ttsconform.fixtures.ops.graph import Graph, Node
from ttsconform.fixtures.ops.schemas import get_row_range
from ttsconform.runners.ggml.api import ROPE_NEOX
from ttsconform.runners.ggml.attention import (
    add_cache_leaf,
    find_cache_leaves,
    lower_attention,
    lower_kv_write,
)
from ttsconform.runners.ggml.builder import GgmlBuilder, GgmlTensor
from ttsconform.runners.ggml.contracts import get_convolution_weight_type
from ttsconform.runners.ggml.convolutions import lower_conv1d, lower_conv_transpose1d
from ttsconform.runners.lowering_table import get_lowering, map_outputs
from ttsconform.runners.protocol import TooLarge, Unsupported

# freq_scale, ext_factor, attn_factor, beta_fast and beta_slow of `ggml_rope_ext`.
NO_ROPE_SCALING = (1.0, 0.0, 1.0, 0.0, 0.0)


def _lower_embedding(builder: GgmlBuilder, weight: GgmlTensor, ids: GgmlTensor) -> GgmlTensor:
    return builder.emit("get_rows", weight, ids, shape=(*ids.shape, weight.shape[1]))


def _lower_linear(
    builder: GgmlBuilder, x: GgmlTensor, weight: GgmlTensor, bias: GgmlTensor | None = None
) -> GgmlTensor:
    row_count = prod(x.shape[:-1])
    output_width, input_width = weight.shape
    rows = builder.reshape(x, row_count, input_width)
    y = builder.emit("mul_mat", weight, rows, shape=(row_count, output_width))
    return builder.emit("add", y, bias) if bias else y


def _lower_norm(
    function_name: str,
    builder: GgmlBuilder,
    x: GgmlTensor,
    gain: GgmlTensor,
    shift: GgmlTensor | None = None,
    *,
    eps: float,
) -> GgmlTensor:
    (width,) = gain.shape
    if x.shape[-1] != width:
        x = builder.reshape(x, *x.shape[:-1], x.shape[-1] // width, width)
    y = builder.emit("mul", builder.emit(function_name, x, eps), gain)
    return builder.emit("add", y, shift) if shift else y


def _lower_rope(
    builder: GgmlBuilder, x: GgmlTensor, positions: GgmlTensor, *, head_dim: int, theta: float
) -> GgmlTensor:
    heads = builder.reshape(x, x.shape[0], x.shape[1] // head_dim, head_dim)
    return builder.emit("rope_ext", heads, positions, None, head_dim, ROPE_NEOX, 0, theta, *NO_ROPE_SCALING)


def _lower_clamp(builder: GgmlBuilder, x: GgmlTensor, *, low: float, high: float) -> GgmlTensor:
    copy = builder.copy(x)  # ggml clamps in place
    return replace(builder.emit("clamp", copy, low, high), in_place_target=copy.pointer)


def _lower_snake(builder: GgmlBuilder, x: GgmlTensor, frequency: GgmlTensor, gain: GgmlTensor) -> GgmlTensor:
    channel_count = x.shape[-2]
    frequency = builder.reshape(frequency, channel_count, 1)
    gain = builder.reshape(gain, channel_count, 1)
    sine = builder.emit("sin", builder.emit("mul", x, frequency))
    # Backends that fuse the snake match its `sqr` node.
    is_unfused = builder.device.mode == "unfused-snake"
    square = builder.emit("mul", sine, sine) if is_unfused else builder.emit("sqr", sine)
    periodic_term = builder.emit("mul", square, gain)
    return builder.emit("add", x, periodic_term)


def _lower_swiglu(builder: GgmlBuilder, gate: GgmlTensor, up: GgmlTensor) -> GgmlTensor:
    if gate.shape == up.shape:
        return builder.emit("swiglu_split", gate, up)
    return builder.emit("mul", builder.emit("silu", gate), up)


def _lower_slice(builder: GgmlBuilder, x: GgmlTensor, **attrs: int) -> GgmlTensor:
    return builder.copy_submatrix(x, get_row_range(attrs, x.shape[0]), range(x.shape[1]))


LOWERINGS: dict[str, Callable[..., GgmlTensor | tuple[GgmlTensor, ...]]] = {
    "embedding": _lower_embedding,
    "linear": _lower_linear,
    "rms_norm": partial(_lower_norm, "rms_norm"),
    "layer_norm": partial(_lower_norm, "norm"),
    "rope": _lower_rope,
    "attention": lower_attention,
    "kv_write": lower_kv_write,
    "swiglu": _lower_swiglu,
    "silu": lambda builder, x: builder.emit("silu", x),
    "gelu": lambda builder, x: builder.emit("gelu_erf", x),
    "tanh": lambda builder, x: builder.emit("tanh", x),
    "leaky_relu": lambda builder, x, *, slope: builder.emit("leaky_relu", x, slope, False),
    "clamp": _lower_clamp,
    "snake": _lower_snake,
    "add": lambda builder, a, b: builder.emit("add", a, b),
    "mul": lambda builder, a, b: builder.emit("mul", a, b),
    "scale": lambda builder, x, *, factor: builder.emit("scale", x, factor),
    "conv1d": lower_conv1d,
    "conv_transpose1d": lower_conv_transpose1d,
    "transpose": lambda builder, x: builder.copy(builder.swap_axes(x, -1)),
    "concat": lambda builder, a, b: builder.concatenate([a, b], -2),
    "slice": _lower_slice,
}


def lower_graph(builder: GgmlBuilder, graph: Graph) -> dict[str, GgmlTensor]:
    """Emit every node of `graph`, or raise Unsupported or TooLarge.

    Returns the tensor that computes each node output, in graph order and without a trailing reshape.
    """
    results: dict[str, GgmlTensor] = {}
    leaves = graph.leaves
    cache_names = find_cache_leaves(graph)

    def get_operand(node: Node, role: str, name: str) -> GgmlTensor | str:
        if role == "positions" and node.schema.indexes_cache:
            return name  # the host converts these to a mask or to row indices
        if name not in leaves:
            return results[name]
        spec = leaves[name]
        if name in cache_names:
            return add_cache_leaf(builder, name, spec.shape)
        dtype = spec.dtype
        if role == "weight" and node.schema.is_convolution:
            dtype = get_convolution_weight_type(builder.device.traits.kind, node.op, dtype)
        return builder.add_leaf(name, spec.shape, dtype)

    for node in graph.nodes:
        lowering = get_lowering(LOWERINGS, node, "ggml")
        operands = [get_operand(node, role, name) for role, name in node.roles.items()]
        try:
            result = lowering(builder, *operands, **node.attrs)
        except (Unsupported, TooLarge) as error:
            raise type(error)(f"{node.output} ({node.op}): {error}") from None
        for name, tensor in map_outputs(node, result).items():
            # A cache keeps its padding rows.
            shape = tensor.shape if node.schema.overwrites_cache else graph.specs[name].shape
            results[name] = builder.reshape(tensor, *shape)
    return {name: tensor.reshape_source or tensor for name, tensor in results.items()}
