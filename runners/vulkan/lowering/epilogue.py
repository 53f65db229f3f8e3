"""The epilogue: element-wise ops that a kernel applies to each value before storing it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from ttsconform.fixtures.ops.graph import Graph, Node
from ttsconform.runners.vulkan.activations import ACTIVATION_CODES, ACTIVATIONS
from ttsconform.runners.vulkan.lowering.lowered_graph import LoweredGraph
from ttsconform.runners.vulkan.tensors import AccessPattern

ELEMENTWISE_OPS = (*ACTIVATIONS, "swiglu", "mul", "add")

# The operand modes of epilogue.glsl.
_ABSENT = 0
_PER_CHANNEL = 1
_PER_ELEMENT = 2


@dataclass(frozen=True, kw_only=True)
class Epilogue:
    """A bias, an activation, a factor and an addend, applied in that order. Each is optional."""

    channel_axis: int | None = None  # the axis that indexes channel_operands; None while unconstrained
    activation: str = ""
    activation_attrs: tuple[float, ...] = ()
    channel_operands: dict[str, str] = field(default_factory=dict)  # role -> tensor, a value per channel
    element_operands: dict[str, str] = field(default_factory=dict)  # role -> tensor, a value per element

    @property
    def roles(self) -> set[str]:
        """The roles of all operands."""
        return {*self.channel_operands, *self.element_operands}

    @property
    def is_bias_only(self) -> bool:
        """Whether the epilogue at most adds a bias."""
        return not self.activation and self.roles <= {"bias"}

    @property
    def constants(self) -> dict[str, int]:
        """The specialization constants of epilogue.glsl."""
        modes = dict.fromkeys(self.channel_operands, _PER_CHANNEL)
        modes |= dict.fromkeys(self.element_operands, _PER_ELEMENT)
        return {
            "BIAS": modes.get("bias", _ABSENT),
            "FACTOR": modes.get("factor", _ABSENT),
            "ADDEND": modes.get("addend", _ABSENT),
            "ACTIVATION": ACTIVATION_CODES[self.activation] if self.activation else 0,
        }

    @property
    def parameters(self) -> dict[str, float]:
        """The push constants of epilogue.glsl."""
        padded_attrs = (*self.activation_attrs, 0.0, 0.0)
        return {"first_attr": padded_attrs[0], "second_attr": padded_attrs[1]}

    def append_node(self, graph: Graph, node: Node, input_name: str) -> Self | None:
        """Return this epilogue followed by `node`, or None if one epilogue cannot express that.

        `input_name` is the input of `node` that holds this epilogue's result.
        """
        if node.op not in ELEMENTWISE_OPS:
            return None
        is_commutative = node.op in ("add", "mul") and not _is_broadcast(graph, node)
        if node.inputs[0] != input_name and not is_commutative:
            return None
        other_inputs = list(node.inputs)
        other_inputs.remove(input_name)
        if node.op == "add":
            if "addend" in self.roles:
                return None
            return self._add_operand(graph, node, "addend", other_inputs[0])
        if self.roles - {"bias"}:
            return None
        if node.op == "mul":
            return self._add_operand(graph, node, "factor", other_inputs[0])
        if self.activation:
            return None
        if node.op == "swiglu":
            return replace(self, activation="silu")._add_operand(graph, node, "factor", other_inputs[0])
        attrs = tuple(float(node.attrs[name]) for name in node.schema.attrs)
        epilogue = replace(self, activation=node.op, activation_attrs=attrs)
        if node.op == "snake":
            frequency, gain = other_inputs
            return epilogue._add_channel_operands({"frequency": frequency, "gain": gain}, axis=-2)
        return epilogue

    def build_accesses(
        self, lowered: LoweredGraph, output_access: AccessPattern, channel_strides: Mapping[str, int]
    ) -> dict[str, AccessPattern]:
        """Return the operands' access patterns. Per-element operands are indexed like `output_access`."""
        accesses = {}
        for role, name in self.channel_operands.items():
            accesses[role] = AccessPattern(lowered.get_tensor(name), channel_strides)
        for role, name in self.element_operands.items():
            accesses[role] = output_access._replace(tensor=lowered.get_tensor(name))
        return accesses

    def _add_operand(self, graph: Graph, node: Node, role: str, name: str) -> Self | None:
        if _is_broadcast(graph, node):
            return self._add_channel_operands({role: name}, axis=-1)
        return replace(self, element_operands=self.element_operands | {role: name})

    def _add_channel_operands(self, operands: dict[str, str], axis: int) -> Self | None:
        if self.channel_axis not in (None, axis):
            return None
        return replace(self, channel_axis=axis, channel_operands=self.channel_operands | operands)


def _is_broadcast(graph: Graph, node: Node) -> bool:
    return graph.specs[node.inputs[0]].shape != graph.specs[node.inputs[1]].shape
