"""Allocate buffers, and copy data between them and the host."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import vulkan as vk

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.runners.vulkan.commands import record_and_submit
from ttsconform.runners.vulkan.device import Handle, VulkanDevice

STAGING_BYTES = 2**24
_BUFFER_USAGE = (
    vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT
    | vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT
    | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
)
_MAPPABLE = vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
# The acceptable memory property flags, in order of preference.
_HOST_MEMORY_FLAGS = (_MAPPABLE | vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT, _MAPPABLE)
_DEVICE_MEMORY_FLAGS = (vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT,)


class BufferAddress(NamedTuple):
    """A location in a device buffer."""

    buffer: Handle
    offset_bytes: int


def allocate_buffer(
    device: VulkanDevice, size_bytes: int, resources: ExitStack, *, is_host_visible: bool = False
) -> tuple[Handle, Handle]:
    """Create a buffer, and return it and its memory. Closing `resources` frees both."""
    buffer_info = vk.VkBufferCreateInfo(size=size_bytes, usage=_BUFFER_USAGE)
    buffer = vk.vkCreateBuffer(device.handle, buffer_info, None)
    resources.callback(vk.vkDestroyBuffer, device.handle, buffer, None)
    requirements = vk.vkGetBufferMemoryRequirements(device.handle, buffer)
    acceptable_flags = _HOST_MEMORY_FLAGS if is_host_visible else _DEVICE_MEMORY_FLAGS
    # Drivers list their memory types fastest first, and must offer a buffer a mappable and a local one.
    type_index = next(
        index
        for flags in acceptable_flags
        for index in range(device.memory_properties.memoryTypeCount)
        if requirements.memoryTypeBits >> index & 1
        and device.memory_properties.memoryTypes[index].propertyFlags & flags == flags
    )
    allocate_info = vk.VkMemoryAllocateInfo(allocationSize=requirements.size, memoryTypeIndex=type_index)
    memory = vk.vkAllocateMemory(device.handle, allocate_info, None)
    resources.callback(vk.vkFreeMemory, device.handle, memory, None)
    vk.vkBindBufferMemory(device.handle, buffer, memory, 0)
    return buffer, memory


class VulkanStagingBuffer:
    """The mapped buffer through which all data is copied between the host and the device."""

    def __init__(self, device: VulkanDevice, resources: ExitStack) -> None:
        self._device = device
        self._buffer, memory = allocate_buffer(device, STAGING_BYTES, resources, is_host_visible=True)
        self._mapping = np.frombuffer(vk.vkMapMemory(device.handle, memory, 0, STAGING_BYTES, 0), np.uint8)

    def upload_arrays(self, uploads: Iterable[tuple[BufferAddress, Array]]) -> None:
        """Copy each array to its address. Small arrays share a submission, and a large one uses several."""
        copies: list[tuple[Handle, Handle]] = []
        used_bytes = 0
        for address, values in uploads:
            data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
            for start in range(0, len(data), STAGING_BYTES):
                chunk = data[start : start + STAGING_BYTES]
                if used_bytes + len(chunk) > STAGING_BYTES:
                    self._submit_copies(copies)
                    copies = []
                    used_bytes = 0
                self._mapping[used_bytes : used_bytes + len(chunk)] = chunk
                region = vk.VkBufferCopy(used_bytes, address.offset_bytes + start, len(chunk))
                copies.append((address.buffer, region))
                used_bytes += len(chunk)
        if copies:
            self._submit_copies(copies)

    def download_array(self, address: BufferAddress, destination: Array) -> None:
        """Fill the contiguous array `destination` with the data at `address`."""
        data = destination.reshape(-1).view(np.uint8)
        for start in range(0, len(data), STAGING_BYTES):
            chunk = data[start : start + STAGING_BYTES]
            with record_and_submit(self._device) as command_buffer:
                region = vk.VkBufferCopy(address.offset_bytes + start, 0, len(chunk))
                vk.vkCmdCopyBuffer(command_buffer, address.buffer, self._buffer, 1, region)
            chunk[:] = self._mapping[: len(chunk)]

    def download_regions(self, addresses: Sequence[BufferAddress], region_bytes: int) -> Array:
        """Return a row of `region_bytes` bytes for each address. All rows must fit in the staging buffer."""
        with record_and_submit(self._device) as command_buffer:
            for index, (buffer, offset_bytes) in enumerate(addresses):
                region = vk.VkBufferCopy(offset_bytes, index * region_bytes, region_bytes)
                vk.vkCmdCopyBuffer(command_buffer, buffer, self._buffer, 1, region)
        return self._mapping[: len(addresses) * region_bytes].reshape(-1, region_bytes).copy()

    def _submit_copies(self, copies: Iterable[tuple[Handle, Handle]]) -> None:
        with record_and_submit(self._device) as command_buffer:
            for buffer, region in copies:
                vk.vkCmdCopyBuffer(command_buffer, self._buffer, buffer, 1, region)
