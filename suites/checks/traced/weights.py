"""Finds each weight of the reference among the leaves that the engine loaded, and checks its conversion."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import permutations
from typing import NamedTuple

import numpy as np

from ttsconform.fixtures.native.ggml.tensor import get_block_layout
from ttsconform.fixtures.ops.encoding import PLAIN_TYPES, Array
from ttsconform.fixtures.ops.precision import FORMATS, Format
from ttsconform.suites.checks.traced.tensors import FLOAT_TYPES, LEAF_OP, TracedTensor

PREFIX_LENGTH = 256  # the leading values by which a weight is identified
MAX_PREFIX_DISTANCE = 0.5  # relative to the prefix's spread; unrelated weights are 1.4 apart
DERIVATION_ERROR = 2.0**-21  # 8 roundings in f32, for a weight that is computed at load time
NARROW_TYPES: tuple[Format, ...] = ("f16", "bf16")
QUANTIZED_TYPE_PATTERN = re.compile(r"q(\d)_[01k]")


class EngineWeight(NamedTuple):
    """The values with which the engine computes in place of a reference weight."""

    values: Array  # in the reference's layout; the reference's own if there are no `leaves`
    leaves: tuple[TracedTensor, ...]  # each copy that the engine loaded; empty if none resembles the weight
    problem: str = ""  # why `values` are not a conversion of the reference's


class WeightSearch:
    """Searches the leaves of `trace` for weights, in any order of axes and any supported type."""

    def __init__(self, trace: Sequence[TracedTensor]) -> None:
        self._leaves_by_size: dict[int, list[TracedTensor]] = defaultdict(list)
        self._prefixes_by_size: dict[int, Array] = {}
        self._consumers: dict[int, list[TracedTensor]] = defaultdict(list)
        for tensor in trace:
            is_decodable = tensor.type_name in FLOAT_TYPES or QUANTIZED_TYPE_PATTERN.fullmatch(
                tensor.type_name
            )
            if tensor.op == LEAF_OP and tensor.data.size and is_decodable:
                self._leaves_by_size[tensor.size].append(tensor)
            for source in filter(None, tensor.sources):
                self._consumers[source.index].append(tensor)

    def list_consumers(self, weight: EngineWeight) -> list[TracedTensor]:
        """Return the nodes that read `weight`, in the order of computation."""
        consumers = [consumer for leaf in weight.leaves for consumer in self._consumers[leaf.index]]
        return sorted(consumers, key=lambda consumer: consumer.index)

    def _find_leaves(self, reference: Array) -> tuple[tuple[TracedTensor, ...], tuple[int, ...]] | None:
        """Return the leaves that start most like `reference`, and the order in which they store its axes."""
        leaves = self._leaves_by_size[reference.size]
        if not leaves:
            return None
        if reference.size not in self._prefixes_by_size:
            prefixes = [leaf.load_prefix(min(PREFIX_LENGTH, leaf.size)) for leaf in leaves]
            self._prefixes_by_size[reference.size] = np.stack(prefixes)
        matches = []
        for axes in permutations(range(reference.ndim)):
            prefix = reference.transpose(axes).flat[:PREFIX_LENGTH]
            distances = np.linalg.norm(self._prefixes_by_size[reference.size] - prefix, axis=1)
            distances = np.nan_to_num(distances, nan=np.inf)
            rounding = FORMATS["bf16"].roundoff * np.linalg.norm(prefix)
            if distances.min() <= MAX_PREFIX_DISTANCE * np.linalg.norm(prefix - prefix.mean()) + rounding:
                closest = tuple(leaves[index] for index in np.flatnonzero(distances == distances.min()))
                matches.append((distances.min(), closest, axes))
        return min(matches, key=lambda match: match[0])[1:] if matches else None

    def load_weight(self, reference: Array) -> EngineWeight:
        """Return the engine's values of the weight `reference`."""
        match = self._find_leaves(reference)
        if match is None:
            return EngineWeight(reference, leaves=())
        leaves, axes = match
        stored_reference = reference.transpose(axes)
        values = leaves[0].load_prefix(reference.size).reshape(stored_reference.shape)
        problem = check_conversion(values, stored_reference, leaves[0].type_name)
        return EngineWeight(np.ascontiguousarray(values.transpose(np.argsort(axes))), leaves, problem)


def check_conversion(values: Array, reference: Array, type_name: str) -> str:
    """Say why `values` are not `reference` converted to `type_name`; empty if they are."""
    if match := QUANTIZED_TYPE_PATTERN.fullmatch(type_name):
        return _check_quantization(values, reference, type_name, bit_count=int(match[1]))
    if np.array_equal(values, reference):
        return ""
    # A file may hold a weight in a narrower type than the engine loads it in.
    roundoff = DERIVATION_ERROR
    smallest_normal = FORMATS["f32"].smallest_normal
    for narrow_type in NARROW_TYPES:
        if type_name == narrow_type or _is_representable(values, narrow_type):
            roundoff += FORMATS[narrow_type].roundoff
            smallest_normal = max(smallest_normal, FORMATS[narrow_type].smallest_normal)
    is_close = np.abs(values - reference) <= roundoff * np.maximum(np.abs(reference), smallest_normal)
    if is_close.all():
        return ""
    index = int(is_close.argmin())
    return (
        f"{np.count_nonzero(~is_close):,} of its {values.size:,} {type_name} values differ by more than "
        f"rounding; expected {reference.flat[index]:.7g} at offset {index:,}, got {values.flat[index]:.7g}"
    )


def _is_representable(values: Array, type_name: str) -> bool:
    sample = values.flat[:: max(1, values.size // 4096)]
    return np.array_equal(sample.astype(PLAIN_TYPES[type_name]).astype(np.float32), sample)


def _check_quantization(values: Array, reference: Array, type_name: str, bit_count: int) -> str:
    """Limit each block's RMS error to one step of its range. Rounding to the nearest level gives 0.29."""
    block_size, _ = get_block_layout(type_name)
    blocks = reference.reshape(-1, block_size)
    errors = values.reshape(blocks.shape) - blocks
    # A block's scale is stored in f16, whose smallest positive value is 2^-24.
    steps = 2 * np.abs(blocks).max(axis=1) / 2**bit_count + 2.0 ** (bit_count - 24)
    is_close = np.einsum("ij,ij->i", errors, errors) <= block_size * steps**2
    if is_close.all():
        return ""
    return (
        f"{np.count_nonzero(~is_close):,} of its {len(blocks):,} {type_name} blocks differ by more than "
        f"one quantization step, from block {is_close.argmin():,} on"
    )
