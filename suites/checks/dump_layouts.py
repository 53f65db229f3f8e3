"""Enumerate the memory layouts in which a dumped tensor can be read as a tensor of a given shape."""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.schemas import Shape


class LayoutCandidate(NamedTuple):
    """A dumped tensor's values, rearranged to the expected shape."""

    values: Array
    description: str = ""  # empty if the tensor is read as it is stored
    is_ambiguous: bool = False  # the shape does not imply this layout, so a fault could give the same values


def list_layout_candidates(values: Array, shape: Shape) -> list[LayoutCandidate]:
    """Return each interpretation of `values` as a tensor of `shape`, simplest first.

    The list is empty if no supported layout has that shape.
    """
    if values.size != prod(shape):
        return []
    squeezed = values.squeeze()
    squeezed_shape = tuple(size for size in shape if size > 1)
    has_batch_axes = values.ndim > max(len(shape), squeezed.ndim)
    candidates = []
    for candidate in _generate_layouts(squeezed, squeezed_shape):
        steps = []
        if has_batch_axes:
            steps.append("without its batch axes of one")
        if candidate.description:
            steps.append(candidate.description)
        description = f"read {' and '.join(steps)}" if steps else ""
        candidates.append(candidate._replace(values=candidate.values.reshape(shape), description=description))
    return candidates


def _generate_layouts(values: Array, shape: Shape) -> Iterator[LayoutCandidate]:
    """Yield the axis orders of `values` that can be reshaped to `shape`. Neither has an axis of size 1."""
    has_expected_shape = values.shape == shape
    if has_expected_shape:
        yield LayoutCandidate(values)
    if len(shape) != 2:
        return
    if values.shape == shape[::-1]:
        yield LayoutCandidate(values.T, "transposed", is_ambiguous=has_expected_shape)
        if not has_expected_shape:
            yield LayoutCandidate(values, "with its sizes taken as innermost first", is_ambiguous=True)
    elif values.ndim == 1:
        yield LayoutCandidate(values, "as flat rows")
        yield LayoutCandidate(values.reshape(shape[::-1]).T, "as flat columns")
    elif values.ndim == 3:
        has_rows_first = values.shape[0] == shape[0]
        if has_rows_first:
            yield LayoutCandidate(values, "as [rows, heads, width]")
        if values.shape[1] == shape[0]:
            rows_first = values.swapaxes(0, 1)
            yield LayoutCandidate(rows_first, "as [heads, rows, width]", is_ambiguous=has_rows_first)
