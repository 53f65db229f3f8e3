"""Seeded single-node graphs of every op, in irregular shapes, for tests of the oracle and of each runner."""

import random

from ttsconform.fixtures.ops.graph import Graph, Node, Spec
from ttsconform.fixtures.ops.schemas import INDEX_INPUTS, OPS, WEIGHT_INPUTS

BATCHED_OPS = tuple(name for name, schema in OPS.items() if schema.supports_batch)


def build_node_graph(op, shapes, **attrs):
    """Return a single-node graph with inputs of `shapes`, named after their roles, and the output `y`."""
    roles = OPS[op].inputs[: len(shapes)]
    specs = {
        role: Spec(tuple(shape), "i32" if role in INDEX_INPUTS else "f32")
        for role, shape in zip(roles, shapes, strict=True)
    }
    extra_outputs = tuple(f"y{index}" for index in range(1, OPS[op].output_count))
    node = Node(op, roles, "y", attrs, extra_outputs)
    inputs = {role: spec for role, spec in specs.items() if role not in WEIGHT_INPUTS}
    weights = {role: spec for role, spec in specs.items() if role in WEIGHT_INPUTS}
    return Graph(inputs, weights, (node,), node.outputs)


def _append_optional_bias(rng, shapes, channel_count):
    return [*shapes, (channel_count,)] if rng.randint(0, 1) else shapes


def build_sample_graph(op, seed, batch=False):
    """Return a graph of `op` with shapes drawn from `seed`, and a batch axis if `batch` and the op has one.

    An op without a `case` below, such as a new element-wise op, gets inputs of one shape and the
    `example_attrs` of its schema.
    """
    rng = random.Random(f"{op}{seed}")
    row_count = rng.choice([1, 2, 7, 33, 70])
    length = rng.choice([1, 5, 64, 129, 700])
    width = rng.choice([3, 32, 100, 256, 512])
    output_width = rng.choice([1, 5, 64, 130])
    head_dim = rng.choice([16, 64, 128])
    kv_head_count = rng.choice([1, 2])
    group_size = rng.choice([1, 2])
    key_count = row_count + rng.choice([0, 3, 90])
    groups, group_inputs, group_outputs = rng.choice(
        [(1, 3, 5), (1, 40, 70), (1, 24, 1), (2, 3, 4), (12, 1, 1)]
    )
    bias_shapes = _append_optional_bias(rng, [], groups * group_outputs)
    batch_shape = (2,) if batch else ()
    sequence = (*batch_shape, row_count, width)
    signal = (*batch_shape, groups * group_inputs, length)
    match op:
        case "embedding":
            return build_node_graph(op, [(50, width), (row_count,)])
        case "linear":
            shapes = _append_optional_bias(rng, [sequence, (output_width, width)], output_width)
            return build_node_graph(op, shapes)
        case "rms_norm":
            return build_node_graph(op, [(*batch_shape, row_count, width * group_size), (width,)], eps=1e-6)
        case "layer_norm":
            return build_node_graph(op, [sequence, (width,), (width,)], eps=1e-6)
        case "rope":
            shapes = [(row_count, 3 * head_dim), (row_count,)]
            return build_node_graph(op, shapes, head_dim=head_dim, theta=rng.choice([1e4, 1e6]))
        case "attention":
            cache = (key_count, kv_head_count * head_dim)
            shapes = [(row_count, group_size * cache[1]), cache, cache, (row_count,)]
            return build_node_graph(op, shapes, head_dim=head_dim, window=rng.choice([0, 0, 6, 72]))
        case "kv_write":
            return build_node_graph(op, [(key_count, width), (row_count, width), (row_count,)])
        case "add" | "mul":
            return build_node_graph(op, [sequence, rng.choice([sequence, (width,)])])
        case "snake":
            return build_node_graph(op, [signal, signal[-2:-1], signal[-2:-1]])
        case "conv1d":
            tap_count = rng.choice([1, 3, 7])
            dilation = rng.choice([1, 3, 9])
            padding = dilation * (tap_count - 1)
            pad_left = rng.choice([padding, padding // 2])
            return build_node_graph(
                op,
                [signal, (groups * group_outputs, group_inputs, tap_count), *bias_shapes],
                stride=rng.choice([1, 1, 2]),
                dilation=dilation,
                groups=groups,
                pad_left=pad_left,
                pad_right=padding - pad_left,
            )
        case "conv_transpose1d":
            tap_count, stride = rng.choice([(2, 2), (16, 8), (10, 5), (6, 3), (7, 3)])
            trim_left = rng.choice([0, (tap_count - stride) // 2])
            return build_node_graph(
                op,
                [signal, (groups * group_inputs, group_outputs, tap_count), *bias_shapes],
                stride=stride,
                groups=groups,
                trim_left=trim_left,
                trim_right=tap_count - stride - trim_left,
            )
        case "concat":
            return build_node_graph(op, [(row_count, width), (3, width)])
        case "slice":
            start, stop = rng.choice([(-1, 0), (0, 1), (1, -1), (2, 0)])
            return build_node_graph(op, [(row_count + 2, width)], start=start, stop=stop)
    schema = OPS[op]
    return build_node_graph(op, [sequence for _ in schema.inputs], **schema.example_attrs)
