"""Order kernel launches by their data dependencies, and batch them into queue submissions."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ttsconform.runners.vulkan.arithmetic import ceil_div
from ttsconform.runners.vulkan.kernels import WRITABLE_BINDINGS, KernelLaunch
from ttsconform.runners.vulkan.tensors import VulkanTensor
from ttsconform.runners.vulkan.traits import VulkanTraits

type Levels = Sequence[Sequence[KernelLaunch]]  # the launches of one level are independent of each other


class Dispatch(NamedTuple):
    """One vkCmdDispatch: some or all of the workgroups of `launch`."""

    launch: KernelLaunch
    group_range: range
    needs_barrier: bool  # before the dispatch


def assign_levels(launches: Iterable[KernelLaunch], alignment_bytes: int) -> Levels:
    """Put each launch in the earliest level that its dependencies allow. A barrier separates two levels."""
    levels: list[list[KernelLaunch]] = []
    reads: dict[VulkanTensor, list[tuple[range, int]]] = defaultdict(list)
    writes: dict[VulkanTensor, list[tuple[range, int]]] = defaultdict(list)
    for launch in launches:
        accesses = [
            (name in WRITABLE_BINDINGS, view.tensor, view.get_binding_range(alignment_bytes))
            for name, view in launch.views.items()
        ]
        # A launch that depends on no other is not moved earlier. If it were, distant parts of the graph
        # would all hold memory at the same time.
        uses_written_tensor = any(writes[view.tensor] for view in launch.views.values())
        level = 0 if uses_written_tensor else max(len(levels) - 1, 0)
        for is_write, tensor, byte_range in accesses:
            hazards = writes[tensor] + reads[tensor] if is_write else writes[tensor]
            for other_range, other_level in hazards:
                if other_range.start < byte_range.stop and byte_range.start < other_range.stop:
                    level = max(level, other_level + 1)
        for is_write, tensor, byte_range in accesses:
            history = writes if is_write else reads
            history[tensor].append((byte_range, level))
        if level == len(levels):
            levels.append([])
        levels[level].append(launch)
    return levels


def batch_submissions(levels: Levels, traits: VulkanTraits) -> list[list[Dispatch]]:
    """Batch the dispatches, in order, into submissions that stay far below a driver's watchdog timeout."""
    submissions: list[list[Dispatch]] = [[]]
    submission_flops = 0.0
    for dispatch in _generate_dispatches(levels, traits):
        flops = dispatch.launch.cost_flops * len(dispatch.group_range) / dispatch.launch.group_count
        if submission_flops and submission_flops + flops > traits.max_submission_flops:
            submissions.append([])
            submission_flops = 0.0
        submissions[-1].append(dispatch)
        submission_flops += flops
    return submissions


def _generate_dispatches(levels: Levels, traits: VulkanTraits) -> Iterator[Dispatch]:
    for level in levels:
        for index, launch in enumerate(level):
            dispatch_count = int(launch.cost_flops / traits.max_submission_flops) + 1
            groups_per_dispatch = min(ceil_div(launch.group_count, dispatch_count), traits.max_group_count)
            for first_group in range(0, launch.group_count, groups_per_dispatch):
                end_group = min(first_group + groups_per_dispatch, launch.group_count)
                # The dispatches of one launch write disjoint parts of one binding, but without a barrier
                # the validation layers report a race.
                needs_barrier = index == 0 or first_group > 0
                yield Dispatch(launch, range(first_group, end_group), needs_barrier)
