"""Infers a node's arithmetic on ggml's CPU backend from the traced types and ops, never from its error."""

from collections.abc import Sequence
from platform import machine

from ttsconform.fixtures.ops.graph import Node
from ttsconform.fixtures.ops.precision import Contract, Format
from ttsconform.suites.checks.traced.tensors import TracedTensor

ATTENTION_OPS = ("SOFT_MAX", "FLASH_ATTN_EXT")
OFFSET_TYPES = frozenset({"q2_k", "q4_1", "q4_k", "q5_1", "q5_k"})
# ggml's simd-mappings.h sums f16 products in f16 where ARM's vector unit can.
F16_ACCUMULATOR: Format = "f16" if machine() == "aarch64" else "f32"


def infer_contract(
    node: Node, weight_consumers: Sequence[TracedTensor], window: Sequence[TracedTensor]
) -> Contract:
    """Return the contract of `node`.

    `weight_consumers` are the traced nodes that read its weight, and `window` those that follow its inputs.
    """
    if node.schema.is_matrix_product:
        operands = [operand for consumer in weight_consumers for operand in consumer.sources[:2] if operand]
        return _infer_product_contract({operand.type_name for operand in operands})
    if node.op == "attention" and any(map(_is_f16_attention_step, window)):
        return Contract(operand="f16", accumulator="f16")
    if node.op == "gelu" and any(tensor.op == "GELU" for tensor in window):
        return Contract(operand="f16")  # the tanh form, which ggml reads from an f16 table
    return Contract()


def _is_f16_attention_step(tensor: TracedTensor) -> bool:
    """Return whether `tensor` is flash attention, which may sum in f16, or a write to an f16 cache."""
    return tensor.op == "FLASH_ATTN_EXT" or (tensor.op in ("SET_ROWS", "CPY") and tensor.type_name == "f16")


def _infer_product_contract(type_names: set[str]) -> Contract:
    """ggml converts the activations to the weight's type, or to int8 for a quantized one."""
    if quantized_types := {name for name in type_names if name.startswith("q")}:
        return Contract(
            operand="f16",  # of each block's scale
            int8_block=256 if any(name.endswith("_k") for name in quantized_types) else 32,
            offset_block=32 if quantized_types & OFFSET_TYPES else 0,
        )
    if "bf16" in type_names:
        return Contract(operand="bf16")
    if "f16" in type_names:
        return Contract(operand="f16", accumulator=F16_ACCUMULATOR)
    return Contract()
