"""Finds the rows of an expected tensor among the traced tensors, by their values."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.oracle import ExpectedValue
from ttsconform.suites.checks.tolerance import MAX_ERROR_SIGMAS
from ttsconform.suites.checks.traced.tensors import FLOAT_TYPES, TracedTensor

WINDOW_SIZE = 32  # an output is first sought among this many tensors after its last input
PROBE_WIDTH = 16  # the leading columns by which candidate rows are selected
MAX_CANDIDATE_COUNT = 8


class Rows(NamedTuple):
    """The engine's values of a tensor, and for each row the index of the traced tensor that holds it."""

    values: Array
    trace_indices: Array

    def select(self, selection: slice | Array | list[int]) -> "Rows":
        """Return the rows in `selection`."""
        return Rows(self.values[selection], self.trace_indices[selection])


class _Candidate(NamedTuple):
    trace_index: int
    values: Array  # the candidate row, and the rows that follow it in its tensor


class RowSearch:
    """Searches `trace` for rows. One expected tensor may be spread over many traced ones."""

    def __init__(self, trace: Sequence[TracedTensor]) -> None:
        self._trace = trace
        self._probes: dict[tuple[int, int], list[Array]] = {}

    def find_rows(self, expected: ExpectedValue, start_indices: Array, *, is_local: bool = False) -> Rows:
        """Return the rows within the bounds of `expected`, up to the first row that has no match.

        Each is sought from its entry of `start_indices` on; if `is_local`, only in the first window.
        """
        values = np.empty(expected.value.shape, np.float32)
        trace_indices = np.empty(len(values), np.int64)
        row = 0
        while row < len(values):
            remaining = ExpectedValue(expected.value[row:], expected.sigma[row:])
            match = self._find_run(remaining, int(start_indices[row]), is_local)
            if match is None:
                break
            end = row + len(match.values)
            values[row:end] = match.values
            trace_indices[row:end] = match.trace_index
            row = end
        return Rows(values[:row], trace_indices[:row])

    def match_tensor(self, expected: ExpectedValue, tensor: TracedTensor) -> Rows:
        """Return the leading rows of `tensor` that are within the bounds of the same rows of `expected`."""
        values = tensor.load_values().reshape(-1, expected.value.shape[1])
        count = _count_matching_rows(values, expected)
        return Rows(values[:count], np.full(count, tensor.index))

    def find_closest_rows(self, expected_values: Array, start_indices: Array) -> Array | None:
        """Return the rows closest to the leading `expected_values`, from one tensor in their first window."""
        width = expected_values.shape[1]
        start = int(start_indices[0])
        unit_sigma = ExpectedValue(expected_values[0], np.ones(width))
        candidates = list(self._list_candidates(unit_sigma, start, start + WINDOW_SIZE, max_error=np.inf))
        if not candidates:
            return None
        closest = min(
            candidates, key=lambda candidate: np.linalg.norm(candidate.values[0] - unit_sigma.value)
        )
        return closest.values[: len(expected_values)].astype(np.float64)

    def _find_run(self, expected: ExpectedValue, start: int, is_local: bool) -> _Candidate | None:
        """Return the first match of the first row of `expected`, with the following rows that match too.

        A later tensor may be closer by chance, as attention's first row is a rounded copy of its input.
        """
        first_row = ExpectedValue(expected.value[0], expected.sigma[0])
        window_size = WINDOW_SIZE
        while start < len(self._trace):
            matches = []
            for candidate in self._list_candidates(first_row, start, start + window_size, MAX_ERROR_SIGMAS):
                errors = np.abs(candidate.values[0] - first_row.value) / first_row.sigma
                if errors.max() <= MAX_ERROR_SIGMAS:
                    matches.append(((candidate.trace_index, errors @ errors), candidate))
            if matches:
                _, best = min(matches, key=lambda match: match[0])
                row_count = max(1, _count_matching_rows(best.values, expected))
                return best._replace(values=best.values[:row_count])
            if is_local:
                break
            start += window_size
            window_size *= 2
        return None

    def _list_candidates(
        self, row: ExpectedValue, start: int, end: int, max_error: float
    ) -> Iterator[_Candidate]:
        """Yield the rows in `trace[start:end]` with the closest probes, within `max_error` sigmas."""
        width = len(row.value)
        layouts = [
            (tensor, layout_index, probes)
            for tensor in self._trace[start:end]
            for layout_index, probes in enumerate(self._get_probes(tensor, width))
        ]
        if not layouts:
            return
        all_probes = np.concatenate([probes for _, _, probes in layouts])
        errors = (np.abs(all_probes - row.value[:PROBE_WIDTH]) / row.sigma[:PROBE_WIDTH]).max(axis=1)
        accepted = np.flatnonzero(errors <= max_error)
        layout_ends = np.cumsum([len(probes) for _, _, probes in layouts])
        for position in accepted[np.argsort(errors[accepted], kind="stable")[:MAX_CANDIDATE_COUNT]]:
            owner = int(np.searchsorted(layout_ends, position, side="right"))
            tensor, layout_index, _ = layouts[owner]
            rows = _list_row_layouts(tensor, width)[layout_index]
            yield _Candidate(tensor.index, rows[position - layout_ends[owner] :])

    def _get_probes(self, tensor: TracedTensor, width: int) -> list[Array]:
        key = (tensor.index, width)
        if key not in self._probes:
            layouts = _list_row_layouts(tensor, width)
            self._probes[key] = [rows[:, :PROBE_WIDTH].astype(np.float32) for rows in layouts]
        return self._probes[key]


def _count_matching_rows(values: Array, expected: ExpectedValue) -> int:
    count = min(len(values), len(expected.value))
    errors = np.abs(values[:count] - expected.value[:count])
    is_match = (errors <= MAX_ERROR_SIGMAS * expected.sigma[:count]).all(axis=1)
    return count if is_match.all() else int(is_match.argmin())


def _list_row_layouts(tensor: TracedTensor, width: int) -> list[Array]:
    """Return each reading of `tensor` as rows of `width` elements: as stored, transposed or by heads."""
    if tensor.type_name not in FLOAT_TYPES or not tensor.data.size or tensor.size % width:
        return []
    values = tensor.load_values().squeeze()
    layouts = []
    if values.ndim == 1 or width in np.cumprod(values.shape[::-1]):
        layouts.append(values.reshape(-1, width))
    if values.ndim == 2 and len(values) == width:
        layouts.append(values.T)
    if values.ndim == 3 and values.shape[0] * values.shape[2] == width:
        layouts.append(values.swapaxes(0, 1).reshape(-1, width))
    return layouts
