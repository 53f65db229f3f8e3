"""Command buffers that are recorded once and submitted many times."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

import vulkan as vk

from ttsconform.runners.vulkan.device import Handle, VulkanDevice

_NO_TIMEOUT = 2**64 - 1  # the supervisor enforces timeouts
_POLL_SECONDS = 0.005  # waking from a blocking wait takes tens of microseconds, which distorts a short run
_SHADER_STAGE = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT
_DEVICE_STAGES = _SHADER_STAGE | vk.VK_PIPELINE_STAGE_TRANSFER_BIT
_ALL_STAGES = _DEVICE_STAGES | vk.VK_PIPELINE_STAGE_HOST_BIT
_SHADER_ACCESS = vk.VK_ACCESS_SHADER_READ_BIT | vk.VK_ACCESS_SHADER_WRITE_BIT
_TRANSFER_ACCESS = vk.VK_ACCESS_TRANSFER_READ_BIT | vk.VK_ACCESS_TRANSFER_WRITE_BIT
_SHADER_BARRIER = vk.VkMemoryBarrier(
    srcAccessMask=vk.VK_ACCESS_SHADER_WRITE_BIT, dstAccessMask=_SHADER_ACCESS
)
_FULL_BARRIER = vk.VkMemoryBarrier(
    srcAccessMask=vk.VK_ACCESS_SHADER_WRITE_BIT | vk.VK_ACCESS_TRANSFER_WRITE_BIT,
    dstAccessMask=_SHADER_ACCESS | _TRANSFER_ACCESS | vk.VK_ACCESS_HOST_READ_BIT,
)


def record_shader_barrier(command_buffer: Handle) -> None:
    """Make earlier shader writes visible to later shaders."""
    vk.vkCmdPipelineBarrier(
        command_buffer, _SHADER_STAGE, _SHADER_STAGE, 0, 1, _SHADER_BARRIER, 0, None, 0, None
    )


def record_full_barrier(command_buffer: Handle) -> None:
    """Make earlier shader and transfer writes visible to later shaders, transfers and the host."""
    vk.vkCmdPipelineBarrier(
        command_buffer, _DEVICE_STAGES, _ALL_STAGES, 0, 1, _FULL_BARRIER, 0, None, 0, None
    )


class VulkanCommandSequence:
    """A sequence of queue submissions, each with one command buffer."""

    def __init__(self, device: VulkanDevice) -> None:
        self._device = device
        pool_info = vk.VkCommandPoolCreateInfo(queueFamilyIndex=device.queue_family_index)
        self._pool = vk.vkCreateCommandPool(device.handle, pool_info, None)
        self._submit_infos: list[Handle] = []
        # Runs alternate between two sets of fences, so that one set is reset while the device is busy.
        self._fences: list[Handle] = []
        self._spare_fences: list[Handle] = []

    @contextmanager
    def record_submission(self) -> Iterator[Handle]:
        """Yield a command buffer to record into, and append it to the sequence."""
        allocate_info = vk.VkCommandBufferAllocateInfo(commandPool=self._pool, commandBufferCount=1)
        command_buffers = vk.vkAllocateCommandBuffers(self._device.handle, allocate_info)
        vk.vkBeginCommandBuffer(command_buffers[0], vk.VkCommandBufferBeginInfo())
        yield command_buffers[0]
        vk.vkEndCommandBuffer(command_buffers[0])
        self._submit_infos.append(vk.VkSubmitInfo(pCommandBuffers=[command_buffers[0]]))
        for fences in (self._fences, self._spare_fences):
            fences.append(vk.vkCreateFence(self._device.handle, vk.VkFenceCreateInfo(), None))

    def submit_and_wait(self) -> float:
        """Queue every submission, wait for all, and return the duration of the longest in seconds."""
        device = self._device
        start_time = perf_counter()
        self._fences, self._spare_fences = self._spare_fences, self._fences
        for submit_info, fence in zip(self._submit_infos, self._fences, strict=True):
            _check_result(vk.lib.vkQueueSubmit(device.queue, 1, vk.ffi.addressof(submit_info), fence))
        _check_result(vk.lib.vkResetFences(device.handle, len(self._spare_fences), self._spare_fences))
        poll_end_time = start_time + (0 if device.traits.is_software else _POLL_SECONDS)
        longest_seconds = 0.0
        for fence in self._fences:
            while perf_counter() < poll_end_time:
                if vk.lib.vkGetFenceStatus(device.handle, fence) != vk.VK_NOT_READY:
                    break
            _check_result(vk.lib.vkWaitForFences(device.handle, 1, [fence], True, _NO_TIMEOUT))
            end_time = perf_counter()
            longest_seconds = max(longest_seconds, end_time - start_time)
            start_time = end_time
        return longest_seconds

    def close(self) -> None:
        """Destroy the fences and the command buffers."""
        for fence in self._fences + self._spare_fences:
            vk.vkDestroyFence(self._device.handle, fence, None)
        vk.vkDestroyCommandPool(self._device.handle, self._pool, None)


def _check_result(result: int) -> None:
    """Raise for a failed `vk.lib` call. Timed code uses those to avoid the binding's slow conversions."""
    if result != vk.VK_SUCCESS:
        raise vk.exception_codes[result]


@contextmanager
def record_and_submit(device: VulkanDevice) -> Iterator[Handle]:
    """Yield a command buffer, and run it on exit, ordered after all earlier and before all later work."""
    sequence = VulkanCommandSequence(device)
    try:
        with sequence.record_submission() as command_buffer:
            record_full_barrier(command_buffer)
            yield command_buffer
            record_full_barrier(command_buffer)
        sequence.submit_and_wait()
    finally:
        sequence.close()
