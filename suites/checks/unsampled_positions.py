"""Finds the positions of a large output that the oracle must check besides its sample."""

from collections.abc import Sequence

import numpy as np

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.graph import Graph, Node
from ttsconform.fixtures.ops.oracle.checksum import compute_checksum
from ttsconform.fixtures.ops.precision import FORMATS, Contract
from ttsconform.suites.cases.output_sampling import OutputSample, can_sample_channels
from ttsconform.suites.checks.expected_values import compute_expected_node_output
from ttsconform.suites.checks.tolerance import compare_values

SUSPECT_POSITION_COUNT = 4
CHUNK_ELEMENT_COUNT = 2**17  # keeps the oracle's temporaries in the CPU cache


def find_wrong_positions(
    graph: Graph, node: Node, inputs: Sequence[Array], contract: Contract, actual: Array
) -> OutputSample | None:
    """Return some positions at which `actual` is wrong, or None. Every position is examined.

    A dense matrix product is screened by a checksum. Other ops are cheap enough to evaluate in chunks.
    """
    length = actual.shape[node.schema.length_axis]
    if can_sample_channels(node):
        position_groups = [_find_worst_checksums(node, inputs, actual)]
    else:
        chunk_count = min(length, actual.size // CHUNK_ELEMENT_COUNT + 1)
        position_groups = np.array_split(np.arange(length), chunk_count)
    for positions in position_groups:
        sample = OutputSample(positions)
        expected = compute_expected_node_output(graph, node, inputs, contract, sample)
        if compare_values(sample.select_elements(node, actual), expected).accuracy.mismatch_count:
            return sample
    return None


def _find_worst_checksums(node: Node, inputs: Sequence[Array], actual: Array) -> Array:
    """Return the positions whose checksums err most. The oracle then decides, so this needs no bound."""
    rows = np.moveaxis(actual, node.schema.channel_axis, -1)
    # Distinct coefficients, so that neither swapped channels nor opposite errors cancel.
    rng = np.random.default_rng(0)
    channel_count = rows.shape[-1]
    coefficients = np.asarray(
        rng.uniform(1, 2, channel_count) * rng.choice([-1, 1], channel_count), np.float32
    )
    with np.errstate(all="ignore"):
        errors = np.abs(rows @ coefficients - compute_checksum(node, inputs, coefficients))
        magnitudes = np.sqrt(np.einsum("...c,...c", rows, rows))
        relative_errors = errors / (magnitudes + magnitudes.mean() + FORMATS["f32"].smallest_normal)
    position_errors = relative_errors.reshape(-1, relative_errors.shape[-1]).max(axis=0)
    return np.sort(np.argsort(position_errors)[-SUSPECT_POSITION_COUNT:])
