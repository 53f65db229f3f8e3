"""The device limits and features on which kernel selection may depend. The device's name is not one."""

from dataclasses import dataclass
from typing import Literal

type DeviceKind = Literal["discrete", "integrated", "software"]


@dataclass(frozen=True, kw_only=True)
class VulkanTraits:
    """The limits and features of a Vulkan device."""

    kind: DeviceKind
    processor_count: int  # multiprocessors, compute units or cores
    max_group_count: int  # workgroups in one dispatch
    max_thread_count: int  # threads in one workgroup
    shared_memory_bytes: int
    max_binding_bytes: int
    binding_alignment_bytes: int
    max_allocation_bytes: int
    heap_bytes: int
    subgroup_size: int  # a guaranteed size, with shuffle support; otherwise 1
    uses_wide_loads: bool  # loads with 64-bit components are supported, and are faster
    matrix_shapes: dict[str, tuple[int, int, int]]  # M, N and K of cooperative matrices, by operand type

    @property
    def is_software(self) -> bool:
        """Whether the device runs on the host's CPU."""
        return self.kind == "software"

    @property
    def default_thread_count(self) -> int:
        """The workgroup size of a kernel that does not choose its own."""
        return max(self.subgroup_size, 64 if self.is_software else 128)

    @property
    def max_submission_flops(self) -> float:
        """The FLOPs that a slow device of this kind does in 0.25 s. Driver watchdogs allow 2 s."""
        return 1e11 if self.kind == "discrete" else 1e10
