"""Common mistakes of ports, each as another way to evaluate a node."""

from collections.abc import Callable, Iterator, Sequence
from math import pi, sqrt

import numpy as np
from msgspec.structs import replace

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.graph import Node
from ttsconform.fixtures.ops.oracle import ExpectedValue
from ttsconform.fixtures.ops.precision import FORMATS

EPSILONS = (1e-3, 1e-4, 1e-5, 1e-6, 1e-8, 1e-12)
ROPE_BASES = (1e4, 1e5, 5e5, 1e6)
POSITION_SHIFTS = (-2, -1, 1, 2)

type Evaluator = Callable[[Node, Sequence[Array]], ExpectedValue]
type Mistakes = Iterator[tuple[str, ExpectedValue]]


def evaluate_mistakes(node: Node, inputs: Sequence[Array], evaluate: Evaluator) -> Mistakes:
    """Yield the description of each mistake that applies to `node`, and the output that it would give."""
    for description, attrs in _list_attribute_mistakes(node):
        if any(node.attrs[name] != value for name, value in attrs.items()):
            yield description, evaluate(replace(node, attrs={**node.attrs, **attrs}), inputs)
    match node.op:
        case "rope":
            yield from _evaluate_rope_mistakes(node, inputs, evaluate)
        case "attention":
            q, *others = inputs
            yield "no scaling of the scores", evaluate(node, [q * sqrt(node.attrs["head_dim"]), *others])
        case "swiglu":
            gate, up = inputs
            yield "the gate and up projections swapped", evaluate(node, [up, gate])
            yield "GEGLU in place of SwiGLU", _bound_in_f16(_compute_gelu(gate) * up, gate * up)
        case "gelu":
            (x,) = inputs
            yield "GELU's tanh form", _bound_in_f16(_compute_gelu(x), x)
            yield "GELU's sigmoid form (quick GELU)", _bound_in_f16(x / (1 + np.exp(-1.702 * x)), x)
        case "silu":
            (x,) = inputs
            yield "GELU in place of SiLU", _bound_in_f16(_compute_gelu(x), x)


def _list_attribute_mistakes(node: Node) -> list[tuple[str, dict[str, float]]]:
    attrs = node.attrs
    match node.op:
        case "rms_norm" | "layer_norm":
            return [(f"an epsilon of {eps:g} in place of {attrs['eps']:g}", {"eps": eps}) for eps in EPSILONS]
        case "rope":
            return [
                (f"a base of {base:g} in place of {attrs['theta']:g}", {"theta": base}) for base in ROPE_BASES
            ]
        case "attention":
            return [(f"no sliding window, where it is {attrs['window']} rows", {"window": 0})]
        case "conv1d":
            padding = attrs["pad_left"] + attrs["pad_right"]
            centered = {"pad_left": padding - padding // 2, "pad_right": padding // 2}
            undilated = {"dilation": 1, "pad_left": attrs["pad_left"] // attrs["dilation"]}
            return [("centered padding in place of causal", centered), ("no dilation", undilated)]
        case "conv_transpose1d":
            swapped = {"trim_left": attrs["trim_right"], "trim_right": attrs["trim_left"]}
            return [("the output trimmed at the other end", swapped)]
    return []


def _evaluate_rope_mistakes(node: Node, inputs: Sequence[Array], evaluate: Evaluator) -> Mistakes:
    x, positions = inputs
    pair_count = node.attrs["head_dim"] // 2
    columns = np.arange(x.shape[1]).reshape(-1, pair_count, 2).swapaxes(1, 2).ravel()
    value, sigma = (part[:, np.argsort(columns)] for part in evaluate(node, [x[:, columns], positions]))
    yield "interleaved RoPE (GPT-J) in place of half-split (NeoX)", ExpectedValue(value, sigma)
    for shift in POSITION_SHIFTS:
        yield f"positions shifted by {shift:+}", evaluate(node, [x, np.maximum(positions + shift, 0)])
    yield "position 0 for every row, or no RoPE", evaluate(node, [x, np.zeros_like(positions)])


def _compute_gelu(x: Array) -> Array:
    return np.asarray(x * (1 + np.tanh(sqrt(2 / pi) * (x + 0.044715 * x**3))) / 2)


def _bound_in_f16(value: Array, magnitude: Array) -> ExpectedValue:
    """Bound an activation that ggml may read from an f16 table."""
    f16 = FORMATS["f16"]
    return ExpectedValue(
        value, f16.roundoff * (np.abs(magnitude) + f16.smallest_normal * np.abs(magnitude).max())
    )
