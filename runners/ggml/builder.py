"""A builder of ggml tensors. It tracks their shapes, outermost axis first, as ggml's structs are opaque."""

from collections import ChainMap, defaultdict
from collections.abc import Callable, Hashable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ttsconform.fixtures.ops.encoding import PLAIN_TYPES, Array
from ttsconform.fixtures.ops.schemas import Shape
from ttsconform.runners.ggml.api import GGML_TYPES, GgmlApi, InitParams
from ttsconform.runners.ggml.devices import GgmlDevice
from ttsconform.runners.protocol import TooLarge, Unsupported

TENSORS_PER_CONTEXT = 1024
GUARD_PATTERN = np.full(256, 12345.0, np.float32)
# The NumPy type that holds each ggml type on the host. Quantized types are raw bytes.
HOST_TYPES = ChainMap[Any, Any]({"i64": np.int64}, PLAIN_TYPES, defaultdict(lambda: np.uint8))


@dataclass(frozen=True)
class GgmlTensor:
    """A pointer to a `ggml_tensor`, with its shape and type."""

    pointer: int
    shape: Shape
    dtype: str
    reshape_source: "GgmlTensor | None" = None  # the tensor that this is a reshape of
    in_place_target: int | None = None  # the tensor whose memory an in-place op wrote to

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


class LeafBinding(NamedTuple):
    """A ggml leaf, and the function that derives its contents from an input or weight of the graph."""

    tensor: GgmlTensor
    source_name: str | None  # None for a constant
    convert: Callable[[Array], Array]

    def prepare_data(self, source_values: Array) -> Array:
        """Return the leaf's contents as a contiguous array of its host type."""
        return np.ascontiguousarray(self.convert(source_values), HOST_TYPES[self.tensor.dtype])


def list_root_pointers(tensors: Iterable[GgmlTensor]) -> list[int]:
    """Return the pointers that a ggml graph must include for `tensors`, without duplicates.

    In-place targets are listed too, because older ggml does not count the target of `set_rows` as an input.
    """
    pointers = []
    for tensor in tensors:
        if tensor.in_place_target:
            pointers.append(tensor.in_place_target)
        pointers.append(tensor.pointer)
    return list(dict.fromkeys(pointers))


def create_context(api: GgmlApi, cleanup: ExitStack, size_bytes: int) -> int:
    """Create a ggml context for `size_bytes` of metadata, which `cleanup` frees."""
    context: int = api.init(InitParams(mem_size=size_bytes, mem_buffer=None, no_alloc=True))
    cleanup.callback(api.free, context)
    return context


class ContextPool:
    """A list of ggml contexts that grows with the number of tensors."""

    def __init__(self, api: GgmlApi, cleanup: ExitStack) -> None:
        self._api = api
        self._cleanup = cleanup
        self.contexts: list[int] = []
        self.tensor_count = 0

    def reserve_tensor(self) -> int:
        """Return a context that has capacity for one more tensor."""
        if self.tensor_count % TENSORS_PER_CONTEXT == 0:
            # Doubled, because an op in a fork may create an auxiliary tensor.
            size_bytes = 2 * TENSORS_PER_CONTEXT * self._api.tensor_overhead()
            self.contexts.append(create_context(self._api, self._cleanup, size_bytes))
        self.tensor_count += 1
        return self.contexts[-1]


class GgmlBuilder:
    """Creates the tensors of one graph for `device`. Closing `cleanup` frees them.

    With `has_guards`, a guard tensor follows each node in its context.
    """

    def __init__(
        self, api: GgmlApi, device: GgmlDevice, cleanup: ExitStack, has_guards: bool = False
    ) -> None:
        self.api = api
        self.device = device
        # Leaves get their own buffers: the graph allocator would reuse that memory, and corrupt a rerun.
        self.leaf_pool = ContextPool(api, cleanup)
        self.node_pool = ContextPool(api, cleanup)
        self.leaf_bindings: dict[Hashable, LeafBinding] = {}
        self.has_guards = has_guards
        self.guard_names: dict[int, str] = {}  # the call that precedes each guard tensor

    def add_leaf(
        self,
        source_name: str | None,
        shape: Shape,
        dtype: str,
        convert: Callable[[Array], Array] = np.asarray,
        variant: str = "",
    ) -> GgmlTensor:
        """Return the leaf whose contents are `convert` applied to the graph's tensor `source_name`.

        Equal calls share one leaf. `variant` distinguishes leaves that differ only in `convert`.
        """
        key = (source_name, shape, dtype, variant)
        if key not in self.leaf_bindings:
            context = self.leaf_pool.reserve_tensor()
            pointer = self.api.new_tensor_4d(context, GGML_TYPES[dtype], *_get_extents(shape))
            self.leaf_bindings[key] = LeafBinding(GgmlTensor(pointer, shape, dtype), source_name, convert)
        return self.leaf_bindings[key].tensor

    def emit(
        self, name: str, first: GgmlTensor, *rest: Any, shape: Shape = (), dtype: str = "f32"
    ) -> GgmlTensor:
        """Call `ggml_<name>`, or raise Unsupported or TooLarge if the backend rejects the result.

        The result's `shape` defaults to that of `first`.
        """
        result = self._create_node(name, first, *rest, shape=shape or first.shape, dtype=dtype)
        if self.has_guards:
            context = self.node_pool.reserve_tensor()
            guard = self.api.new_tensor_4d(context, GGML_TYPES["f32"], *_get_extents(GUARD_PATTERN.shape))
            self.guard_names[guard] = f"the {result} result of ggml_{name}"
        if self.api.backend_supports_op(self.device.handle, result.pointer):
            return result
        operands = [operand for operand in (first, *rest) if isinstance(operand, GgmlTensor)]
        call = f"{self.api.op_desc(result.pointer).decode()}({', '.join(map(str, operands))})"
        required_bytes = max(self.api.nbytes(tensor.pointer) for tensor in (result, *operands))
        max_bytes = self.device.max_tensor_bytes
        if required_bytes > max_bytes:
            raise TooLarge(f"{call} needs a buffer of {required_bytes:,} bytes; the limit is {max_bytes:,}")
        raise Unsupported(f"ggml's {self.device.traits.kind} backend does not support {call}")

    def reshape(self, x: GgmlTensor, *shape: int) -> GgmlTensor:
        """Return `x` with `shape`. No node is added if ggml's four extents would not change.

        Backends fuse only adjacent nodes, so a redundant reshape between two ops would prevent fusion.
        """
        source = x.reshape_source or x
        if _get_extents(shape) == _get_extents(source.shape):
            return replace(source, shape=shape)
        reshaped = self._create_node("reshape_4d", source, *_get_extents(shape), shape=shape, dtype=x.dtype)
        return replace(reshaped, reshape_source=source)

    def swap_axes(self, x: GgmlTensor, axis: int) -> GgmlTensor:
        """Return a view of `x` with the negative `axis` and `axis - 1` exchanged."""
        order = list(range(4))  # ggml numbers axes from the innermost
        order[-axis - 1], order[-axis] = order[-axis], order[-axis - 1]
        shape = list(x.shape)
        shape[axis - 1], shape[axis] = shape[axis], shape[axis - 1]
        return self._create_node("permute", x, *order, shape=tuple(shape), dtype=x.dtype)

    def copy(self, x: GgmlTensor) -> GgmlTensor:
        """Return a contiguous copy of `x`."""
        return self.emit("cont", x, dtype=x.dtype)

    def copy_submatrix(self, x: GgmlTensor, rows: range, columns: range) -> GgmlTensor:
        """Return a contiguous copy of `rows` and `columns` of the f32 or f16 matrix `x`."""
        item_bytes = 2 if x.dtype == "f16" else 4
        stride_bytes = x.shape[-1] * item_bytes
        offset_bytes = rows.start * stride_bytes + columns.start * item_bytes
        shape = (len(rows), len(columns))
        view = self._create_node(
            "view_2d", x, len(columns), len(rows), stride_bytes, offset_bytes, shape=shape, dtype=x.dtype
        )
        return self.copy(view)

    def view_first_rows(self, x: GgmlTensor, row_count: int) -> GgmlTensor:
        """Return a view of the first `row_count` rows of each matrix in the 3-dimensional `x`."""
        matrix_count, capacity, width = x.shape
        row_bytes = width * np.dtype(HOST_TYPES[x.dtype]).itemsize
        shape = (matrix_count, row_count, width)
        strides = (row_bytes, capacity * row_bytes)
        return self._create_node("view_3d", x, *reversed(shape), *strides, 0, shape=shape, dtype=x.dtype)

    def concatenate(self, parts: list[GgmlTensor], axis: int) -> GgmlTensor:
        """Concatenate `parts` along the negative `axis`, as a balanced tree of `concat` nodes."""
        if len(parts) == 1:
            return parts[0]
        middle = len(parts) // 2
        first = self.concatenate(parts[:middle], axis)
        second = self.concatenate(parts[middle:], axis)
        shape = list(first.shape)
        shape[axis] += second.shape[axis]
        return self.emit("concat", first, second, -axis - 1, shape=tuple(shape))

    def _create_node(self, name: str, *arguments: Any, shape: Shape, dtype: str) -> GgmlTensor:
        """Call `ggml_<name>` without a support query. That suffices for a view, which computes nothing."""
        c_arguments = [item.pointer if isinstance(item, GgmlTensor) else item for item in arguments]
        pointer = getattr(self.api, name)(self.node_pool.reserve_tensor(), *c_arguments)
        return GgmlTensor(pointer, shape, dtype)


def _get_extents(shape: Shape) -> Shape:
    """Return ggml's four extents for `shape`, innermost axis first."""
    return (*reversed(shape), 1, 1, 1)[:4]
