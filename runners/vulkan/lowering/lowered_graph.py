"""The tensors and kernel launches of a graph, which the lowerings append to."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from math import prod

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.graph import BLOCKS, Graph, Node
from ttsconform.fixtures.ops.schemas import Shape
from ttsconform.runners.vulkan.kernels import Kernel, KernelLaunch
from ttsconform.runners.vulkan.shader import SHADER_VARIANTS
from ttsconform.runners.vulkan.tensors import (
    AccessPattern,
    IndexRanges,
    TensorView,
    VulkanTensor,
    partition_ranges,
)
from ttsconform.runners.vulkan.traits import VulkanTraits

WEIGHT_TYPES = ("f32", "f16", "bf16")  # the index is the constant WEIGHT_TYPE of weights.glsl
FLOPS_PER_BYTE = 8  # the arithmetic that takes a slow device as long as one byte of memory traffic
MAX_LOOP_ITERATIONS = 8192  # lavapipe silently exits an invocation's loops after 65,535 iterations in total


def index_consumers(graph: Graph) -> dict[str, list[Node]]:
    """Map each tensor name to the nodes that read it, once per use. An unread name maps to []."""
    consumers = defaultdict(list)
    for node in graph.nodes:
        for name in node.inputs:
            consumers[name].append(node)
    return consumers


class LoweredGraph:
    """The device tensors and the kernel launches that compute `graph` on a device with `traits`."""

    def __init__(self, graph: Graph, weights: Mapping[str, Array], traits: VulkanTraits) -> None:
        self.graph = graph
        self.weights = weights
        self.traits = traits
        self.consumers = index_consumers(graph)
        self.tensors: dict[str | tuple[object, ...], VulkanTensor] = {}
        self.launches: list[KernelLaunch] = []

    def get_shape(self, name: str) -> Shape:
        """Return the shape of the graph tensor `name`."""
        return self.graph.specs[name].shape

    def get_tensor(self, name: str) -> VulkanTensor:
        """Return the device tensor with the layout of the graph tensor `name`, creating it if needed."""
        if name not in self.tensors:
            graph = self.graph
            spec = graph.specs[name]
            self.tensors[name] = VulkanTensor(
                name,
                element_count=prod(spec.shape),
                element_bytes=BLOCKS[spec.dtype].nbytes,
                is_persistent=name in graph.inputs or name in graph.weights or name in graph.outputs,
                initializer=(lambda: self.weights[name]) if name in graph.weights else None,
            )
        return self.tensors[name]

    def get_constant_tensor(
        self,
        key: tuple[object, ...],
        initializer: Callable[[], Array],
        *,
        element_count: int,
        element_bytes: int = 4,
    ) -> VulkanTensor:
        """Return the tensor for `key`, whose values `initializer` computes once, when the graph is loaded."""
        tensor = VulkanTensor(
            str(key[0]), element_count, element_bytes, is_persistent=True, initializer=initializer
        )
        return self.tensors.setdefault(key, tensor)

    def fits_one_binding(self, tensor: VulkanTensor) -> bool:
        """Return whether all of `tensor` can be bound at once, with a safety margin."""
        return tensor.nbytes <= self.traits.max_binding_bytes // 2

    def specialize_shader(self, shader_name: str, variant: str = "", /, **constants: int) -> Kernel:
        """Create a kernel from specialization `constants`. `variant` defaults to the device's fastest."""
        if not variant:
            variant = self._select_variant(shader_name)
        defaults = {
            "THREAD_COUNT": self.traits.default_thread_count,
            "SUBGROUP_SIZE": self.traits.subgroup_size,
        }
        values = tuple((name, int(value)) for name, value in (defaults | constants).items())
        return Kernel(f"{shader_name}.{variant}", values)

    def partition_work(
        self, accesses: Mapping[str, AccessPattern], **axes: int | range
    ) -> Iterator[tuple[IndexRanges, dict[str, TensorView]]]:
        """Split the iteration space `axes` (lengths or ranges) until every access fits one binding."""
        ranges = {axis: range(extent) if isinstance(extent, int) else extent for axis, extent in axes.items()}
        return partition_ranges(ranges, accesses, self.traits.max_binding_bytes)

    def add_launch(
        self,
        node: Node,
        kernel: Kernel,
        views: Mapping[str, TensorView],
        *,
        group_count: int,
        parameters: Mapping[str, float],
        flops: float = 0,
        traffic_bytes: int = 0,
    ) -> None:
        """Append a launch of `kernel` for `node`. `traffic_bytes` defaults to the total size of `views`."""
        if not traffic_bytes:
            traffic_bytes = sum(view.nbytes for view in views.values())
        cost_flops = flops + FLOPS_PER_BYTE * traffic_bytes
        label = f"{node.op} {node.output}"
        self.launches.append(KernelLaunch(label, kernel, views, parameters, group_count, cost_flops))

    def _select_variant(self, shader_name: str) -> str:
        variants = SHADER_VARIANTS.get(shader_name, ())
        if self.traits.subgroup_size > 1:
            if self.traits.uses_wide_loads and "wide" in variants:
                return "wide"
            if "subgroups" in variants:
                return "subgroups"
        return "plain"
