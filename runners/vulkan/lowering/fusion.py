"""Fuse nodes into single kernels. Each fusion saves a dispatch, a barrier and a round trip to memory."""

from dataclasses import dataclass, field, replace
from math import prod

from ttsconform.fixtures.ops.graph import Graph, Node
from ttsconform.runners.vulkan.lowering.epilogue import ELEMENTWISE_OPS, Epilogue
from ttsconform.runners.vulkan.lowering.geometry import MATMUL_OPS, get_matmul_geometry
from ttsconform.runners.vulkan.lowering.lowered_graph import MAX_LOOP_ITERATIONS, index_consumers
from ttsconform.runners.vulkan.lowering.tiling import uses_matvec
from ttsconform.runners.vulkan.shader import BINDING_COUNT
from ttsconform.runners.vulkan.traits import VulkanTraits

_DECODE_HEAD_DIMS = (8, 16, 32, 64, 128)  # those that decode_attention.comp supports


@dataclass(frozen=True, kw_only=True)
class FusedNode:
    """A node, and the neighbouring nodes that its kernel also computes."""

    node: Node
    output: str  # the output of the last of the nodes
    input_norm: Node | None = None  # the RMS norm that produces the node's input
    up_projection: Node | None = None  # a linear layer on the same input, which the node gates in a SwiGLU
    epilogue: Epilogue = field(default_factory=Epilogue)  # for an element-wise node, it includes the node
    cache_write: Node | None = None  # the KV write that consumes the node's output
    qkv_producers: tuple["FusedNode", ...] = ()  # of an attention's query, keys and values
    sum_terms: tuple[str, ...] = ()  # the operands of a chain of additions

    @property
    def input_name(self) -> str:
        """The first tensor that the kernel reads: the input of `input_norm`, or else of `node`."""
        first_node = self.input_norm if self.input_norm else self.node
        return first_node.inputs[0]

    @property
    def norm_eps(self) -> float:
        """The epsilon of `input_norm`, or zero without one."""
        return float(self.input_norm.attrs["eps"]) if self.input_norm else 0.0

    @property
    def has_fused_consumer(self) -> bool:
        """Whether a node that follows `node` is fused into it."""
        return self.output != self.node.output


def fuse_nodes(graph: Graph, traits: VulkanTraits) -> list[FusedNode]:
    """Group the nodes of `graph` into kernels, ordered by the last node of each."""
    return _FusionPass(graph, traits).fuse_nodes()


class _FusionPass:
    def __init__(self, graph: Graph, traits: VulkanTraits) -> None:
        self._graph = graph
        self._traits = traits
        self._producers = {node.output: node for node in graph.nodes}
        self._consumers = index_consumers(graph)
        # Fusion delays a read, and by then a KV write may have modified one of these tensors in place.
        self._overwritten_names = {node.inputs[0] for node in graph.nodes if node.schema.overwrites_cache}
        self._fused_by_output: dict[str, FusedNode] = {}

    def fuse_nodes(self) -> list[FusedNode]:
        for node in self._graph.nodes:
            fused = self._fuse_node(node)
            self._fused_by_output[node.output] = fused
        self._remove_inlined_norms()
        for node in self._graph.nodes:
            if node.op == "attention" and self._is_decode_attention(node):
                producers = tuple(self._fused_by_output.pop(name) for name in node.inputs[:3])
                attention = self._fused_by_output[node.output]
                self._fused_by_output[node.output] = replace(attention, qkv_producers=producers)
        return list(self._fused_by_output.values())

    def _fuse_node(self, node: Node) -> FusedNode:
        """Apply the first rule that matches `node`. A rule removes the producers that it fuses."""
        for apply_rule in (self._fuse_swiglu, self._fuse_sum, self._fuse_into_producer):
            if fused := apply_rule(node):
                return fused
        epilogue = self._create_epilogue(node)
        input_norm = self._find_input_norm(node)
        return FusedNode(node=node, output=node.output, input_norm=input_norm, epilogue=epilogue)

    def _create_epilogue(self, node: Node) -> Epilogue:
        if node.op in MATMUL_OPS:
            operands = {"bias": node.roles["bias"]} if "bias" in node.roles else {}
            return Epilogue(channel_axis=-2 if node.schema.is_convolution else -1, channel_operands=operands)
        epilogue = Epilogue().append_node(self._graph, node, node.inputs[0])
        return Epilogue() if epilogue is None else epilogue

    def _find_fusable_producer(self, name: str) -> FusedNode | None:
        """Return the producer of the tensor `name`, if it can be moved to the tensor's only consumer."""
        producer = self._fused_by_output.get(name)
        if not producer or len(self._consumers[name]) > 1 or name in self._graph.outputs:
            return None
        read_names = {
            *producer.node.inputs,
            *producer.sum_terms,
            *producer.epilogue.channel_operands.values(),
            *producer.epilogue.element_operands.values(),
        }
        return producer if self._overwritten_names.isdisjoint(read_names) else None

    def _fuse_swiglu(self, node: Node) -> FusedNode | None:
        """Fuse a SwiGLU with its two producers, if they are linear layers of one input without bias."""
        if node.op != "swiglu":
            return None
        gate, up = map(self._find_fusable_producer, node.inputs)
        if not (gate and up and self._is_single_pass_matvec(gate.node) and up.node.op == "linear"):
            return None
        if any(linear.has_fused_consumer or "bias" in linear.node.roles for linear in (gate, up)):
            return None
        gate_spec, up_spec = (self._graph.weights.get(linear.node.roles["weight"]) for linear in (gate, up))
        if gate.node.inputs[0] != up.node.inputs[0] or gate_spec != up_spec:
            return None
        del self._fused_by_output[gate.output]
        del self._fused_by_output[up.output]
        return replace(gate, output=node.output, up_projection=up.node)

    def _fuse_sum(self, node: Node) -> FusedNode | None:
        """Fuse an addition with the chain of additions that produces its first input."""
        if node.op != "add":
            return None
        producer = self._find_fusable_producer(node.inputs[0])
        if not producer or producer.node.op != "add":
            return None
        if producer.has_fused_consumer and not producer.sum_terms:
            return None
        earlier_terms = producer.sum_terms if producer.sum_terms else producer.node.inputs
        terms = (*earlier_terms, node.inputs[1])
        # The output needs a binding too, and sum.comp does not broadcast.
        if len(terms) == BINDING_COUNT or len({self._graph.specs[name] for name in terms}) > 1:
            return None
        del self._fused_by_output[producer.output]
        return replace(producer, output=node.output, sum_terms=terms)

    def _fuse_into_producer(self, node: Node) -> FusedNode | None:
        """Fuse an element-wise node into a producer's epilogue, or a KV write into a RoPE."""
        for name in node.inputs:
            producer = self._find_fusable_producer(name)
            if not producer:
                continue
            has_epilogue = producer.node.op in (*MATMUL_OPS, *ELEMENTWISE_OPS) and not producer.sum_terms
            # A SwiGLU is never appended to an epilogue, so that its two inputs are computed concurrently.
            if has_epilogue and node.op != "swiglu":
                epilogue = producer.epilogue.append_node(self._graph, node, name)
                if epilogue:
                    del self._fused_by_output[name]
                    return replace(producer, output=node.output, epilogue=epilogue)
            if self._can_fuse_cache_write(producer, node):
                del self._fused_by_output[name]
                return replace(producer, output=node.output, cache_write=node)
        return None

    def _can_fuse_cache_write(self, producer: FusedNode, node: Node) -> bool:
        rope = producer.node
        return (
            rope.op == "rope"
            and node.op == "kv_write"
            and not producer.cache_write
            and node.inputs[1:] == (rope.output, rope.roles["positions"])
            and self._graph.specs[node.output].nbytes <= self._traits.max_binding_bytes // 2
        )

    def _find_input_norm(self, node: Node) -> Node | None:
        """Return the RMS norm that produces the first input of `node`, if the node's kernel can inline it."""
        norm = self._producers.get(node.inputs[0])
        if not norm or norm.op != "rms_norm":
            return None
        if norm.output in node.inputs[1:] or not self._overwritten_names.isdisjoint(norm.inputs):
            return None
        (norm_width,) = self._graph.specs[norm.roles["gain"]].shape
        if node.op == "rope":
            return norm if norm_width == node.attrs["head_dim"] else None
        shape = self._graph.specs[norm.output].shape
        # Every workgroup recomputes the norm, which is only faster for one or two rows.
        if self._is_single_pass_matvec(node) and norm_width == shape[-1] and prod(shape[:-1]) <= 2:
            return norm
        return None

    def _is_single_pass_matvec(self, node: Node) -> bool:
        """Return whether matvec.comp computes `node` in one pass, on a device with expensive dispatches."""
        if node.op != "linear" or self._traits.is_software:
            return False
        geometry = get_matmul_geometry(self._graph, node)
        max_input_count = min(4 * MAX_LOOP_ITERATIONS, self._traits.max_binding_bytes // 16)
        return geometry.input_count <= max_input_count and uses_matvec(geometry, self._traits)

    def _remove_inlined_norms(self) -> None:
        """Remove each norm that is not a graph output, and that all of its consumers inline."""
        inlined_edges = {
            (fused.input_norm.output, consumer.output)
            for fused in self._fused_by_output.values()
            for consumer in (fused.node, fused.up_projection)
            if consumer and fused.input_norm
        }
        for name in list(self._fused_by_output):
            edges = {(name, consumer.output) for consumer in self._consumers[name]}
            if edges and edges <= inlined_edges and name not in self._graph.outputs:
                del self._fused_by_output[name]

    def _is_decode_attention(self, node: Node) -> bool:
        """Return whether decode_attention.comp computes the attention `node` and its inputs' producers."""
        head_dim = node.attrs["head_dim"]
        positions = node.roles["positions"]
        if self._traits.is_software or self._traits.subgroup_size == 1:
            return False
        if node.attrs["window"] or head_dim not in _DECODE_HEAD_DIMS:
            return False
        q, k, v = map(self._fused_by_output.get, node.inputs[:3])
        if not (q and k and v and q.input_norm and k.input_norm and k.cache_write and not q.cache_write):
            return False
        return (
            q.node.op == "rope"
            and v.node.op == "kv_write"
            and self._graph.specs[positions].shape == (1,)
            and q.node.attrs == k.node.attrs
            and q.node.attrs["head_dim"] == head_dim
            and q.norm_eps == k.norm_eps
            and all(producer.node.inputs[-1] == positions for producer in (q, k, v))
            and {q.input_norm.roles["gain"], k.input_norm.roles["gain"]} <= self._graph.weights.keys()
            and self._find_fusable_producer(q.output) is not None
            and v.node.roles["rows"] not in self._overwritten_names
            and all(self._consumers[cache.output][0] is node for cache in (k, v))
        )
