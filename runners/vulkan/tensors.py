"""Device tensors, views of them, and the partitioning of work so that each view fits a storage binding."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.runners.protocol import TooLarge
from ttsconform.runners.vulkan.arithmetic import round_up, round_up_to_power_of_two

MAX_ALIGNMENT_BYTES = 256  # the largest binding alignment that Vulkan allows a device to require

type IndexRanges = dict[str, range]  # a region of a kernel's iteration space, by axis name


@dataclass(eq=False)
class VulkanTensor:
    """A flat array in device memory. Tensors are compared by identity."""

    name: str
    element_count: int
    element_bytes: int = 4
    is_persistent: bool = False  # its memory is never reused for another tensor
    initializer: Callable[[], Array] | None = None  # returns the values to upload when the graph is loaded

    @property
    def nbytes(self) -> int:
        """The allocated size, including alignment padding."""
        return round_up(self.element_count * self.element_bytes, MAX_ALIGNMENT_BYTES)


class TensorView(NamedTuple):
    """The elements of `tensor` from `start` up to, but excluding, `stop`."""

    tensor: VulkanTensor
    start: int
    stop: int

    @property
    def nbytes(self) -> int:
        """The size of the viewed elements."""
        return (self.stop - self.start) * self.tensor.element_bytes

    def get_binding_range(self, alignment_bytes: int) -> range:
        """Return the byte range of the tensor that a binding of this view covers."""
        element_bytes = self.tensor.element_bytes
        aligned_start = self.start * element_bytes // alignment_bytes * alignment_bytes
        return range(aligned_start, round_up(self.stop * element_bytes, 16))


class AccessPattern(NamedTuple):
    """The elements of `tensor` that a kernel accesses at each point of its iteration space.

    They are `run_length` consecutive elements, starting at `offset` plus the sum of index * stride.
    """

    tensor: VulkanTensor
    strides: Mapping[str, int]  # by axis name
    run_length: int = 1
    offset: int = 0

    def get_view(self, ranges: IndexRanges) -> TensorView:
        """Return the smallest view that contains all accesses within `ranges`."""
        first = self.offset + sum(ranges[axis][0] * stride for axis, stride in self.strides.items())
        last = self.offset + sum(ranges[axis][-1] * stride for axis, stride in self.strides.items())
        return TensorView(self.tensor, first, min(last + self.run_length, self.tensor.element_count))


def partition_ranges(
    ranges: IndexRanges, accesses: Mapping[str, AccessPattern], max_binding_bytes: int
) -> Iterator[tuple[IndexRanges, dict[str, TensorView]]]:
    """Bisect `ranges`, largest stride first, until every view fits one binding; yield ranges and views."""
    views = {name: access.get_view(ranges) for name, access in accesses.items()}
    for name, view in views.items():
        if view.nbytes <= max_binding_bytes - 2 * MAX_ALIGNMENT_BYTES:
            continue
        strides = {axis: stride for axis, stride in accesses[name].strides.items() if len(ranges[axis]) > 1}
        if not strides:
            raise TooLarge(
                f"{view.tensor.name} cannot be split to fit a storage buffer of {max_binding_bytes} bytes"
            )
        axis = max(strides, key=strides.__getitem__)
        middle = round_up_to_power_of_two(len(ranges[axis])) // 2  # the first half has only complete tiles
        for half in (ranges[axis][:middle], ranges[axis][middle:]):
            yield from partition_ranges(ranges | {axis: half}, accesses, max_binding_bytes)
        return
    yield ranges, views
