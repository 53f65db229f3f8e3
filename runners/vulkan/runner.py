"""The Vulkan runner: one device, its pipeline cache and its staging buffer."""

from collections.abc import Mapping
from contextlib import ExitStack

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.graph import Graph, Node
from ttsconform.fixtures.ops.precision import Contract
from ttsconform.runners.protocol import Description
from ttsconform.runners.vulkan.contracts import describe_precision, get_contract
from ttsconform.runners.vulkan.device import VulkanDevice, translate_driver_errors
from ttsconform.runners.vulkan.lowering import lower_graph
from ttsconform.runners.vulkan.memory import VulkanStagingBuffer
from ttsconform.runners.vulkan.pipelines import VulkanPipelineCache
from ttsconform.runners.vulkan.program import VulkanProgram
from ttsconform.runners.vulkan.shader import compute_shader_fingerprint


class VulkanRunner:
    """The `Runner` for a Vulkan device. It takes ownership of `device`."""

    def __init__(self, device: VulkanDevice) -> None:
        self.device = device
        self.traits = device.traits
        self._resources = ExitStack()
        self._resources.callback(device.close)
        with translate_driver_errors():
            self._pipelines = VulkanPipelineCache(device, self._resources)
            self._staging_buffer = VulkanStagingBuffer(device, self._resources)

    def describe(self) -> Description:
        """Describe the shaders, the device and its driver."""
        return Description(
            engine="ttsconform shaders",
            version=compute_shader_fingerprint(),
            device=self.device.name,
            kind="cpu" if self.traits.is_software else "gpu",
            driver=self.device.driver_description,
            precision=describe_precision(self.traits),
        )

    def contract(self, graph: Graph, node: Node) -> Contract:
        """Return the precision with which `node` is computed."""
        return get_contract(self.traits, graph, node)

    def load(self, graph: Graph, weights: Mapping[str, Array]) -> VulkanProgram:
        """Lower `graph`, compile its kernels and upload `weights`."""
        lowered = lower_graph(graph, weights, self.traits)
        return VulkanProgram(lowered, self.device, self._pipelines, self._staging_buffer)

    def close(self) -> None:
        """Destroy the device. Close its programs first."""
        self._resources.close()
