"""Compile kernels to compute pipelines, and cache them for the lifetime of the device."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import vulkan as vk

from ttsconform.runners.vulkan.device import Handle, VulkanDevice
from ttsconform.runners.vulkan.kernels import Kernel
from ttsconform.runners.vulkan.shader import BINDING_COUNT, PUSH_CONSTANT_BYTES, load_shader

COMPUTE_STAGE = vk.VK_SHADER_STAGE_COMPUTE_BIT
STORAGE_BUFFER = vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER
_REQUIRE_FULL_SUBGROUPS = 2  # a shader stage flag that the binding does not define


class VulkanPipelineCache:
    """The compiled pipelines of one device, which share one layout. Closing `resources` destroys them."""

    def __init__(self, device: VulkanDevice, resources: ExitStack) -> None:
        self._device = device
        self._resources = resources
        self._pipelines: dict[Kernel, Handle] = {}
        self.dispatched_kernels: set[Kernel] = set()
        bindings = [
            vk.VkDescriptorSetLayoutBinding(slot, STORAGE_BUFFER, 1, COMPUTE_STAGE)
            for slot in range(BINDING_COUNT)
        ]
        set_layout_info = vk.VkDescriptorSetLayoutCreateInfo(pBindings=bindings)
        self.set_layout = vk.vkCreateDescriptorSetLayout(device.handle, set_layout_info, None)
        resources.callback(vk.vkDestroyDescriptorSetLayout, device.handle, self.set_layout, None)
        push_constant_range = vk.VkPushConstantRange(COMPUTE_STAGE, 0, PUSH_CONSTANT_BYTES)
        layout_info = vk.VkPipelineLayoutCreateInfo(
            pSetLayouts=[self.set_layout], pPushConstantRanges=[push_constant_range]
        )
        self.pipeline_layout = vk.vkCreatePipelineLayout(device.handle, layout_info, None)
        resources.callback(vk.vkDestroyPipelineLayout, device.handle, self.pipeline_layout, None)

    def __getitem__(self, kernel: Kernel) -> Handle:
        return self._pipelines[kernel]

    def compile_kernels(self, kernels: Iterable[Kernel]) -> None:
        """Compile, in parallel, those of `kernels` that are not cached."""
        with ThreadPoolExecutor() as executor:
            list(executor.map(self._add_pipeline, set(kernels) - self._pipelines.keys()))

    def _add_pipeline(self, kernel: Kernel) -> None:
        pipeline = self._create_pipeline(kernel)
        self._pipelines[kernel] = pipeline
        self._resources.callback(vk.vkDestroyPipeline, self._device.handle, pipeline, None)

    def _create_pipeline(self, kernel: Kernel) -> Handle:
        device = self._device
        shader = load_shader(kernel.shader_name)
        constants = dict(kernel.constants)
        values_by_id = {shader.constant_ids[name]: value for name, value in constants.items()}
        data = vk.ffi.new("uint32_t[]", list(values_by_id.values()))
        entries = [
            vk.VkSpecializationMapEntry(constant_id, 4 * index, 4)
            for index, constant_id in enumerate(values_by_id)
        ]
        specialization = vk.VkSpecializationInfo(pMapEntries=entries, dataSize=4 * len(entries), pData=data)
        uses_subgroups = not kernel.shader_name.endswith(".plain")
        subgroup_size_info = vk.VkPipelineShaderStageRequiredSubgroupSizeCreateInfo(
            requiredSubgroupSize=constants["SUBGROUP_SIZE"]
        )
        module_info = vk.VkShaderModuleCreateInfo(codeSize=len(shader.code), pCode=shader.code)
        module = vk.vkCreateShaderModule(device.handle, module_info, None)
        try:
            stage_info = vk.VkPipelineShaderStageCreateInfo(
                pNext=subgroup_size_info if uses_subgroups and device.has_variable_subgroup_size else None,
                flags=_REQUIRE_FULL_SUBGROUPS if uses_subgroups else 0,
                stage=COMPUTE_STAGE,
                module=module,
                pName="main",
                pSpecializationInfo=specialization,
            )
            pipeline_info = vk.VkComputePipelineCreateInfo(stage=stage_info, layout=self.pipeline_layout)
            return vk.vkCreateComputePipelines(device.handle, vk.VK_NULL_HANDLE, 1, pipeline_info, None)[0]
        finally:
            vk.vkDestroyShaderModule(device.handle, module, None)
