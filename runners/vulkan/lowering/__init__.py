"""Lower a graph to kernel launches. This package makes no Vulkan calls."""

from collections.abc import Callable, Mapping

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.graph import Graph, Node
from ttsconform.runners.lowering_table import get_lowering
from ttsconform.runners.protocol import Unsupported
from ttsconform.runners.vulkan.lowering.attention import lower_attention
from ttsconform.runners.vulkan.lowering.decode_attention import lower_decode_attention
from ttsconform.runners.vulkan.lowering.elementwise import lower_elementwise
from ttsconform.runners.vulkan.lowering.epilogue import ELEMENTWISE_OPS
from ttsconform.runners.vulkan.lowering.fusion import FusedNode, fuse_nodes
from ttsconform.runners.vulkan.lowering.geometry import MATMUL_OPS
from ttsconform.runners.vulkan.lowering.lowered_graph import WEIGHT_TYPES, LoweredGraph
from ttsconform.runners.vulkan.lowering.matmul import lower_matmul
from ttsconform.runners.vulkan.lowering.movement import (
    lower_concat,
    lower_embedding,
    lower_kv_write,
    lower_slice,
    lower_transpose,
)
from ttsconform.runners.vulkan.lowering.row_ops import lower_norm, lower_rope
from ttsconform.runners.vulkan.traits import VulkanTraits

type Lowering = Callable[[LoweredGraph, FusedNode], None]

# A unary element-wise op is added to this table by its line in activations.py.
LOWERINGS: dict[str, Lowering] = {
    **dict.fromkeys(ELEMENTWISE_OPS, lower_elementwise),
    **dict.fromkeys(MATMUL_OPS, lower_matmul),
    "rms_norm": lower_norm,
    "layer_norm": lower_norm,
    "rope": lower_rope,
    "attention": lower_attention,
    "embedding": lower_embedding,
    "kv_write": lower_kv_write,
    "transpose": lower_transpose,
    "concat": lower_concat,
    "slice": lower_slice,
}


def lower_graph(graph: Graph, weights: Mapping[str, Array], traits: VulkanTraits) -> LoweredGraph:
    """Lower `graph` for a device with `traits`. Raise Unsupported if a node or a dtype has no lowering."""
    for node in graph.nodes:
        _check_support(graph, node)
    lowered = LoweredGraph(graph, weights, traits)
    for name in graph.inputs:
        lowered.get_tensor(name)  # an input must be writable even if no node reads it
    for fused in fuse_nodes(graph, traits):
        lowering = lower_decode_attention if fused.qkv_producers else LOWERINGS[fused.node.op]
        lowering(lowered, fused)
    return lowered


def _check_support(graph: Graph, node: Node) -> None:
    get_lowering(LOWERINGS, node, "Vulkan")
    for role, name in node.roles.items():
        dtype = graph.specs[name].dtype
        supported_types = WEIGHT_TYPES if role == "weight" else ("f32", "i32")
        if dtype not in supported_types:
            raise Unsupported(f"{node.op} {node.output}: there is no shader for a {dtype} {role}")
