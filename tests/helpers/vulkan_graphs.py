"""Graphs for the tests of the Vulkan runner."""

from helpers.op_samples import build_node_graph

from ttsconform.fixtures.ops.graph import Graph, Node, Spec


def build_conv_graph(x_shape, weight_shape, dilation=1):
    """Return a causal convolution with a bias."""
    attrs = {"stride": 1, "dilation": dilation, "groups": 1, "pad_left": weight_shape[2] - 1, "pad_right": 0}
    return build_node_graph("conv1d", [x_shape, weight_shape, weight_shape[:1]], **attrs)


def build_conv_transpose_graph(x_shape, weight_shape, stride):
    """Return a causal transposed convolution with a bias."""
    attrs = {"stride": stride, "groups": 1, "trim_left": 0, "trim_right": max(weight_shape[2] - stride, 0)}
    return build_node_graph("conv_transpose1d", [x_shape, weight_shape, weight_shape[1:2]], **attrs)


def build_attention_graph(row_count, key_count, head_dim=16, head_count=2, window=0):
    """Return an attention with one KV head."""
    cache_shape = (key_count, head_dim)
    shapes = [(row_count, head_count * head_dim), cache_shape, cache_shape, (row_count,)]
    return build_node_graph("attention", shapes, head_dim=head_dim, window=window)


class GraphBuilder:
    """Builds a graph node by node, from the specs of its inputs."""

    def __init__(self, **inputs):
        self._inputs = inputs
        self._weights = {}
        self._nodes = []

    def add_node(self, op, *operands, **attrs):
        """Append a node and return its output's name. An operand is a name, or the shape of a new weight."""
        input_names = []
        for operand in operands:
            if isinstance(operand, str):
                input_names.append(operand)
            else:
                weight_name = f"w{len(self._weights)}"
                self._weights[weight_name] = Spec(operand)
                input_names.append(weight_name)
        output_name = f"n{len(self._nodes)}"
        self._nodes.append(Node(op, tuple(input_names), output_name, attrs))
        return output_name

    def build_graph(self, *output_names):
        """Return the graph of the nodes added so far."""
        return Graph(self._inputs, self._weights, tuple(self._nodes), output_names)


def build_decoder_layer(row_count, cached_row_count=150):
    """Return a transformer layer, whose outputs are the hidden state and both KV caches."""
    cache = Spec((row_count + cached_row_count, 32))
    builder = GraphBuilder(
        x=Spec((row_count, 96)), positions=Spec((row_count,), "i32"), keys=cache, values=cache
    )
    add_node = builder.add_node
    normalized = add_node("rms_norm", "x", (96,), eps=1e-6)
    q = add_node("rms_norm", add_node("linear", normalized, (64, 96)), (16,), eps=1e-6)
    k = add_node("rms_norm", add_node("linear", normalized, (32, 96)), (16,), eps=1e-6)
    q = add_node("rope", q, "positions", head_dim=16, theta=1e4)
    k = add_node("rope", k, "positions", head_dim=16, theta=1e4)
    keys = add_node("kv_write", "keys", k, "positions")
    values = add_node("kv_write", "values", add_node("linear", normalized, (32, 96)), "positions")
    attention = add_node("attention", q, keys, values, "positions", head_dim=16, window=0)
    scaled = add_node("mul", add_node("linear", attention, (96, 64)), (96,))
    residual = add_node("add", "x", scaled)
    normalized = add_node("rms_norm", residual, (96,), eps=1e-6)
    gate = add_node("linear", normalized, (160, 96))
    up = add_node("linear", normalized, (160, 96))
    down = add_node("linear", add_node("swiglu", gate, up), (96, 160))
    return builder.build_graph(add_node("add", down, residual), keys, values)


def build_vocoder_block():
    """Return an upsampling layer, a residual unit and an output convolution."""
    builder = GraphBuilder(x=Spec((60, 64)))
    add_node = builder.add_node
    conv_attrs = {"stride": 1, "groups": 1, "pad_right": 0}
    x = add_node("transpose", add_node("gelu", add_node("linear", "x", (64, 64), (64,))))
    x = add_node("conv_transpose1d", x, (64, 48, 10), (48,), stride=5, groups=1, trim_left=0, trim_right=5)
    branch = add_node("snake", x, (48,), (48,))
    branch = add_node("conv1d", branch, (48, 48, 7), (48,), dilation=3, pad_left=18, **conv_attrs)
    branch = add_node("snake", branch, (48,), (48,))
    branch = add_node("conv1d", branch, (48, 48, 1), (48,), dilation=1, pad_left=0, **conv_attrs)
    x = add_node("snake", add_node("add", x, branch), (48,), (48,))
    audio = add_node("conv1d", x, (1, 48, 7), (1,), dilation=1, pad_left=6, **conv_attrs)
    return builder.build_graph(add_node("clamp", audio, low=-1, high=1))
