"""Assign each tensor a location in device memory. Activations with disjoint lifetimes share one."""

from collections.abc import Iterable
from typing import NamedTuple

from ttsconform.runners.protocol import TooLarge
from ttsconform.runners.vulkan.schedule import Levels
from ttsconform.runners.vulkan.tensors import MAX_ALIGNMENT_BYTES, VulkanTensor
from ttsconform.runners.vulkan.traits import VulkanTraits

MAX_BLOCK_BYTES = 2**29  # tensors share allocations of up to this size
GUARD_BYTES = MAX_ALIGNMENT_BYTES  # follow each slot


class MemoryLayout(NamedTuple):
    """The allocations that a graph needs, and each tensor's location in them."""

    block_bytes: list[int]  # the size of each allocation
    locations: dict[VulkanTensor, tuple[int, int]]  # the block's index, and the byte offset in it
    guarded_tensors: list[VulkanTensor]  # the largest of each slot: its guard region follows it


def compute_memory_layout(
    levels: Levels, persistent_tensors: Iterable[VulkanTensor], traits: VulkanTraits
) -> MemoryLayout:
    """Lay out `persistent_tensors` and the activations of `levels`. Raise TooLarge if they do not fit."""
    block_bytes: list[int] = []
    locations = {}
    guarded_tensors = []
    max_block_bytes = min(MAX_BLOCK_BYTES, traits.max_allocation_bytes)
    persistent_slots = [[tensor] for tensor in dict.fromkeys(persistent_tensors)]
    for slot in persistent_slots + _assign_activation_slots(levels):
        largest = max(slot, key=lambda tensor: tensor.nbytes)
        slot_bytes = largest.nbytes + GUARD_BYTES
        guarded_tensors.append(largest)
        if slot_bytes > traits.max_allocation_bytes:
            raise TooLarge(
                f"{largest.name} exceeds the maximum allocation size, {traits.max_allocation_bytes:,} bytes"
            )
        if not block_bytes or block_bytes[-1] + slot_bytes > max_block_bytes:
            block_bytes.append(0)
        for tensor in slot:
            locations[tensor] = (len(block_bytes) - 1, block_bytes[-1])
        block_bytes[-1] += slot_bytes
    total_bytes = sum(block_bytes)
    if total_bytes > traits.heap_bytes:
        raise TooLarge(f"the graph needs {total_bytes:,} bytes, and the device has {traits.heap_bytes:,}")
    return MemoryLayout(block_bytes, locations, guarded_tensors)


def _assign_activation_slots(levels: Levels) -> list[list[VulkanTensor]]:
    """Group the activations into slots. The tensors of one slot have disjoint lifetimes."""
    first_levels: dict[VulkanTensor, int] = {}
    last_levels: dict[VulkanTensor, int] = {}
    for level_index, level in enumerate(levels):
        tensors = [view.tensor for launch in level for view in launch.views.values()]
        for tensor in tensors:
            if not tensor.is_persistent:
                first_levels.setdefault(tensor, level_index)
                last_levels[tensor] = level_index
    slots: list[list[VulkanTensor]] = []
    slot_bytes: list[int] = []
    for tensor, first_level in first_levels.items():
        free_indices = [index for index, slot in enumerate(slots) if last_levels[slot[-1]] < first_level]
        if not free_indices:
            free_indices = [len(slots)]
            slots.append([])
            slot_bytes.append(0)
        # Best fit: the smallest slot that is large enough, or else the one that must grow least.
        best_index = min(
            free_indices,
            key=lambda index: (slot_bytes[index] < tensor.nbytes, abs(slot_bytes[index] - tensor.nbytes)),
        )
        slots[best_index].append(tensor)
        slot_bytes[best_index] = max(slot_bytes[best_index], tensor.nbytes)
    return slots
