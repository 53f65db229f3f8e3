"""The precision contracts of the Vulkan runner."""

from ttsconform.fixtures.ops.graph import Graph, Node
from ttsconform.fixtures.ops.precision import Contract
from ttsconform.runners.vulkan.lowering.geometry import MATMUL_OPS, get_matmul_geometry
from ttsconform.runners.vulkan.lowering.tiling import uses_cooperative_matrices
from ttsconform.runners.vulkan.traits import VulkanTraits


def get_contract(traits: VulkanTraits, graph: Graph, node: Node) -> Contract:
    """Return the precision with which a device with `traits` computes `node`.

    16-bit weights convert to f32 exactly, so only cooperative matrices lose precision.
    """
    if node.op in MATMUL_OPS:
        geometry = get_matmul_geometry(graph, node)
        if uses_cooperative_matrices(geometry, traits):
            return Contract(operand="f16" if geometry.weight_type == "f16" else "bf16")
    return Contract()


def describe_precision(traits: VulkanTraits) -> str:
    """Summarize the contracts of a device with `traits` in one sentence."""
    summary = "True f32 throughout"
    if traits.matrix_shapes and not traits.is_software:
        weight_types = " or ".join(traits.matrix_shapes)
        summary += f", except that large products with {weight_types} weights round activations to that type"
    return summary
