"""The tensors of a traced program."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import gcd, prod
from typing import NamedTuple

from ttsconform.fixtures.native.ggml.tensor import Tensor, decode_bytes, decode_elements, get_block_layout
from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.schemas import Shape

LEAF_OP = "LEAF"  # a weight or an input
IDS_OP = "IDS"  # the ids of the GET_ROWS that follows
FLOAT_TYPES = ("f32", "f16", "bf16")
MAX_BLOCKS_PER_ROW = 256  # gguf decodes 16 rows at a time, so long rows are faster


@dataclass(frozen=True, kw_only=True, eq=False)
class TracedTensor:
    """A leaf that the program read, or the output of a node that it computed."""

    index: int  # in the order of computation
    op: str  # ggml's name, LEAF_OP or IDS_OP
    layout: Tensor
    data: Array = field(repr=False)  # the stored bytes; empty if they were not read
    sources: tuple["TracedTensor | None", ...] = field(repr=False)  # None for a cache

    @property
    def type_name(self) -> str:
        """ggml's name of the type, in lower case."""
        return self.layout.type

    @property
    def shape(self) -> Shape:
        """The four sizes, outermost first."""
        return self.layout.array_shape

    @property
    def size(self) -> int:
        """The number of elements."""
        return prod(self.layout.shape)

    def load_values(self) -> Array:
        """Return the values, as integers or in f32."""
        return decode_bytes(self.layout, self.data)

    def load_prefix(self, count: int) -> Array:
        """Return the first `count` values of a leaf, without decoding the rest."""
        block_size, block_bytes = get_block_layout(self.type_name)
        block_count = -(-count // block_size)
        if block_size == 1:
            prefix = Tensor("", self.type_name, (count, 1, 1, 1), self.layout.strides)
            return decode_bytes(prefix, self.data).ravel()
        blocks = self.data[: block_count * block_bytes].reshape(
            -1, gcd(block_count, MAX_BLOCKS_PER_ROW), block_bytes
        )
        return decode_elements(self.layout, blocks).ravel()[:count]


class Lookup(NamedTuple):
    """A GET_ROWS node: its output, the table that it read, and the ids."""

    output: TracedTensor
    table: TracedTensor
    ids: list[int]


def list_lookups(trace: Sequence[TracedTensor]) -> list[Lookup]:
    """Return the lookups in tables that are leaves."""
    return [
        Lookup(tensor, table, trace[tensor.index - 1].load_values().ravel().tolist())
        for tensor in trace
        if tensor.op == "GET_ROWS" and (table := tensor.sources[0]) and table.op == LEAF_OP
    ]
