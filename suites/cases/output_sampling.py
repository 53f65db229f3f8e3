"""Selects the elements of a large output that the oracle evaluates."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.graph import Graph, Node
from ttsconform.fixtures.ops.oracle import ExpectedValue, evaluate_node
from ttsconform.fixtures.ops.precision import Contract
from ttsconform.fixtures.ops.schemas import Axis

MAX_UNSAMPLED_FLOPS = 5e7
MAX_UNSAMPLED_ELEMENT_COUNT = 50_000
SAMPLE_ELEMENT_COUNT = 4096
MIN_RANDOM_INDEX_COUNT = 24


class OutputSample(NamedTuple):
    """A grid of elements in a node's first output. None selects the whole axis."""

    positions: Array | None = None  # indices along the op's length axis
    channels: Array | None = None  # indices along the other of the last two axes

    def get_indices(self, node: Node, shape: Sequence[int]) -> list[Array]:
        """Return the selected indices along each axis of an output of `shape`."""
        selected = {axis % len(shape): indices for axis, indices in self._list_sampled_axes(node)}
        return [selected.get(axis, np.arange(size)) for axis, size in enumerate(shape)]

    def select_elements(self, node: Node, output: Array) -> Array:
        """Return the selected elements of the complete `output` of `node`."""
        for axis, indices in self._list_sampled_axes(node):
            output = np.take(output, indices, axis=axis)
        return output

    def evaluate_node(self, node: Node, inputs: Sequence[Array], contract: Contract) -> ExpectedValue:
        """Run the oracle for the selected elements only, given the complete `inputs` of `node`."""
        if self.channels is not None:
            inputs = _select_output_channels(node, inputs, self.channels)
        return evaluate_node(node, inputs, contract, self.positions)

    def _list_sampled_axes(self, node: Node) -> list[tuple[int, Array]]:
        axes = ((node.schema.length_axis, self.positions), (node.schema.channel_axis, self.channels))
        return [(axis, indices) for axis, indices in axes if indices is not None]


def choose_output_sample(graph: Graph, node: Node) -> OutputSample:
    """Return the elements of the output of `node` to check: all of them, unless the node is large.

    The sample is seeded by the length, so each point of a length sweep checks other channels. The first
    points and the probes check all channels.
    """
    shape = graph.specs[node.output].shape
    flops = graph.compute_work(node).flops
    if flops <= MAX_UNSAMPLED_FLOPS and prod(shape) <= MAX_UNSAMPLED_ELEMENT_COUNT:
        return OutputSample()
    length = shape[node.schema.length_axis]
    rng = np.random.default_rng(length)
    positions = _choose_indices(length, SAMPLE_ELEMENT_COUNT * length // prod(shape), rng)
    if not can_sample_channels(node) or flops * len(positions) / length <= MAX_UNSAMPLED_FLOPS:
        return OutputSample(positions)
    channel_count = SAMPLE_ELEMENT_COUNT // max(len(positions), 32)
    return OutputSample(positions, _choose_indices(shape[node.schema.channel_axis], channel_count, rng))


def can_sample_channels(node: Node) -> bool:
    """Whether each output channel has its own slice of the weight, and reads all input channels."""
    return (
        node.schema.is_matrix_product and Axis.OUTPUT_CHANNELS in node.schema.get_axes(node.attrs)["weight"]
    )


def _select_output_channels(node: Node, inputs: Sequence[Array], channels: Array) -> list[Array]:
    axes_by_role = node.schema.get_axes(node.attrs)
    selected = []
    for role, values in zip(node.roles, inputs, strict=True):
        axes = axes_by_role.get(role, ())
        if Axis.OUTPUT_CHANNELS in axes:
            values = np.take(values, channels, axis=axes.index(Axis.OUTPUT_CHANNELS) - len(axes))
        selected.append(values)
    return selected


def _choose_indices(size: int, random_count: int, rng: np.random.Generator) -> Array:
    """Return both ends of an axis, both sides of each power of two, and about `random_count` others."""
    random_count = max(random_count, MIN_RANDOM_INDEX_COUNT)
    if size <= random_count:
        return np.arange(size)
    edges = [0, 1, size - 2, size - 1, *(2**power + offset for power in range(4, 24) for offset in (-1, 0))]
    indices = np.union1d(edges, rng.integers(size, size=random_count))
    return np.asarray(indices[indices < size])
