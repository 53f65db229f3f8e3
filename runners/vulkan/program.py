"""A lowered graph on the device: its memory, its descriptor sets and its command buffers."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import vulkan as vk

from ttsconform.fixtures.ops.encoding import PLAIN_TYPES, Array
from ttsconform.runners.protocol import NodeCallback
from ttsconform.runners.vulkan.commands import VulkanCommandSequence, record_and_submit, record_shader_barrier
from ttsconform.runners.vulkan.device import Handle, VulkanDevice, translate_driver_errors
from ttsconform.runners.vulkan.lowering.lowered_graph import LoweredGraph
from ttsconform.runners.vulkan.memory import BufferAddress, VulkanStagingBuffer, allocate_buffer
from ttsconform.runners.vulkan.memory_layout import GUARD_BYTES, MemoryLayout, compute_memory_layout
from ttsconform.runners.vulkan.pipelines import COMPUTE_STAGE, STORAGE_BUFFER, VulkanPipelineCache
from ttsconform.runners.vulkan.schedule import Dispatch, assign_levels, batch_submissions
from ttsconform.runners.vulkan.shader import BINDING_COUNT, PUSH_CONSTANT_BYTES, load_shader
from ttsconform.runners.vulkan.tensors import MAX_ALIGNMENT_BYTES, TensorView, VulkanTensor

_BIND_POINT = vk.VK_PIPELINE_BIND_POINT_COMPUTE
_GUARD_PATTERN = np.full(GUARD_BYTES, 0x5A, np.uint8)


class _LaunchBindings(NamedTuple):
    descriptor_set: Handle
    base_offsets: list[int]  # the offset of each view in its binding, in elements


class VulkanProgram:
    """The `Program` of the Vulkan runner. All commands are recorded when it is created."""

    def __init__(
        self,
        lowered: LoweredGraph,
        device: VulkanDevice,
        pipelines: VulkanPipelineCache,
        staging_buffer: VulkanStagingBuffer,
    ) -> None:
        self._lowered = lowered
        self._device = device
        self._pipelines = pipelines
        self._staging_buffer = staging_buffer
        # Every slot needs a valid descriptor, so the placeholder is bound to those that a launch omits.
        placeholder = VulkanTensor("placeholder", MAX_ALIGNMENT_BYTES, is_persistent=True)
        self._placeholder_view = TensorView(placeholder, 0, 1)
        levels = assign_levels(lowered.launches, lowered.traits.binding_alignment_bytes)
        self.submissions = batch_submissions(levels, lowered.traits)
        persistent_tensors = [tensor for tensor in lowered.tensors.values() if tensor.is_persistent]
        layout = compute_memory_layout(levels, [placeholder, *persistent_tensors], lowered.traits)
        with ExitStack() as resources, translate_driver_errors():
            self._addresses = self._allocate_tensors(layout, resources)
            pipelines.compile_kernels(launch.kernel for launch in lowered.launches)
            self._bindings = self._create_descriptor_sets(resources)
            self._commands = VulkanCommandSequence(device)
            resources.callback(self._commands.close)
            for dispatches in self.submissions:
                with self._commands.record_submission() as command_buffer:
                    self.record_dispatches(command_buffer, dispatches)
            self._warm_up_memory()
            self._warm_up_kernels()
            staging_buffer.upload_arrays(
                (address, tensor.initializer())
                for tensor, address in self._addresses.items()
                if tensor.initializer
            )
            self._guard_addresses = {
                tensor: BufferAddress(buffer, offset_bytes + tensor.nbytes)
                for tensor in layout.guarded_tensors
                for buffer, offset_bytes in [self._addresses[tensor]]
            }
            staging_buffer.upload_arrays(
                (address, _GUARD_PATTERN) for address in self._guard_addresses.values()
            )
            self._resources = resources.pop_all()

    def write(self, name: str, values: Array) -> None:
        """Copy `values` to the input `name`."""
        spec = self._lowered.graph.inputs[name]
        values = np.asarray(values, PLAIN_TYPES[spec.dtype]).reshape(spec.shape)
        address = self._addresses[self._lowered.get_tensor(name)]
        with translate_driver_errors():
            self._staging_buffer.upload_arrays([(address, values)])

    def run(self, entering: NodeCallback) -> float:
        """Run the graph, and return the duration of the longest submission in seconds."""
        with translate_driver_errors():
            return self._commands.submit_and_wait()

    def read(self, name: str) -> Array:
        """Copy the output `name` to the host."""
        values = np.empty(self._lowered.get_shape(name), np.float32)
        address = self._addresses[self._lowered.get_tensor(name)]
        with translate_driver_errors():
            self._staging_buffer.download_array(address, values)
        return values

    def find_overwritten_guard(self) -> str | None:
        """Return the name of a tensor whose guard region has changed, if there is one."""
        with translate_driver_errors():
            guards = self._staging_buffer.download_regions(list(self._guard_addresses.values()), GUARD_BYTES)
        is_overwritten = (guards != _GUARD_PATTERN).any(axis=1)
        return list(self._guard_addresses)[is_overwritten.argmax()].name if is_overwritten.any() else None

    def close(self) -> None:
        """Free the program's memory, descriptor sets and command buffers."""
        self._resources.close()

    def record_dispatches(self, command_buffer: Handle, dispatches: Iterable[Dispatch]) -> None:
        """Record `dispatches`, with their barriers and bindings, into `command_buffer`."""
        layout = self._pipelines.pipeline_layout
        bound_kernel = None
        for launch, group_range, needs_barrier in dispatches:
            if needs_barrier:
                record_shader_barrier(command_buffer)
            if launch.kernel != bound_kernel:
                vk.lib.vkCmdBindPipeline(command_buffer, _BIND_POINT, self._pipelines[launch.kernel])
                bound_kernel = launch.kernel
            descriptor_set, base_offsets = self._bindings[id(launch)]
            shader = load_shader(launch.kernel.shader_name)
            push_data = shader.pack_push_constants(base_offsets, group_range.start, launch.parameters)
            vk.lib.vkCmdBindDescriptorSets(
                command_buffer, _BIND_POINT, layout, 0, 1, [descriptor_set], 0, vk.ffi.NULL
            )
            vk.lib.vkCmdPushConstants(
                command_buffer, layout, COMPUTE_STAGE, 0, PUSH_CONSTANT_BYTES, push_data
            )
            vk.lib.vkCmdDispatch(command_buffer, len(group_range), 1, 1)

    def _allocate_tensors(
        self, layout: MemoryLayout, resources: ExitStack
    ) -> dict[VulkanTensor, BufferAddress]:
        buffers = [allocate_buffer(self._device, size, resources)[0] for size in layout.block_bytes]
        return {
            tensor: BufferAddress(buffers[block_index], offset_bytes)
            for tensor, (block_index, offset_bytes) in layout.locations.items()
        }

    def _create_descriptor_sets(self, resources: ExitStack) -> dict[int, _LaunchBindings]:
        """Create a descriptor set for each launch. The result is keyed by `id(launch)`."""
        device_handle = self._device.handle
        launches = self._lowered.launches
        pool_size = vk.VkDescriptorPoolSize(STORAGE_BUFFER, BINDING_COUNT * len(launches))
        pool_info = vk.VkDescriptorPoolCreateInfo(maxSets=len(launches), pPoolSizes=[pool_size])
        pool = vk.vkCreateDescriptorPool(device_handle, pool_info, None)
        resources.callback(vk.vkDestroyDescriptorPool, device_handle, pool, None)
        set_layouts = [self._pipelines.set_layout] * len(launches)
        allocate_info = vk.VkDescriptorSetAllocateInfo(descriptorPool=pool, pSetLayouts=set_layouts)
        descriptor_sets = vk.vkAllocateDescriptorSets(device_handle, allocate_info)
        buffer_infos = vk.ffi.new("VkDescriptorBufferInfo[]", BINDING_COUNT)
        write = vk.VkWriteDescriptorSet(
            descriptorCount=BINDING_COUNT, descriptorType=STORAGE_BUFFER, pBufferInfo=buffer_infos
        )
        bindings = {}
        for launch, descriptor_set in zip(launches, descriptor_sets, strict=True):
            slots = load_shader(launch.kernel.shader_name).binding_slots
            views_by_slot = {slots[name]: view for name, view in launch.views.items()}
            base_offsets = []
            for slot in range(BINDING_COUNT):
                view = views_by_slot.get(slot, self._placeholder_view)
                buffer, offset_bytes = self._addresses[view.tensor]
                byte_range = view.get_binding_range(self._lowered.traits.binding_alignment_bytes)
                buffer_infos[slot] = (buffer, offset_bytes + byte_range.start, len(byte_range))
                base_offsets.append(view.start - byte_range.start // view.tensor.element_bytes)
            write.dstSet = descriptor_set
            vk.lib.vkUpdateDescriptorSets(device_handle, 1, vk.ffi.addressof(write), 0, vk.ffi.NULL)
            bindings[id(launch)] = _LaunchBindings(descriptor_set, base_offsets)
        return bindings

    def _warm_up_memory(self) -> None:
        """Zero the memory that no upload initializes, because drivers map a page on its first access."""
        # Sorted by size, so that an address shared by several tensors gets the size of the largest.
        tensors = sorted(self._addresses, key=lambda tensor: tensor.nbytes)
        slot_bytes = {self._addresses[tensor]: tensor.nbytes for tensor in tensors if not tensor.initializer}
        with record_and_submit(self._device) as command_buffer:
            for (buffer, offset_bytes), size_bytes in slot_bytes.items():
                vk.lib.vkCmdFillBuffer(command_buffer, buffer, offset_bytes, size_bytes, 0)

    def _warm_up_kernels(self) -> None:
        """Dispatch each new kernel with zero workgroups, because lavapipe compiles at the first dispatch."""
        dispatches = {
            launch.kernel: Dispatch(launch, range(0), needs_barrier=True)
            for launch in self._lowered.launches
            if launch.kernel not in self._pipelines.dispatched_kernels
        }
        if dispatches:
            with record_and_submit(self._device) as command_buffer:
                self.record_dispatches(command_buffer, dispatches.values())
            self._pipelines.dispatched_kernels.update(dispatches)
