"""Probes: seeded variations of an op, each targeting a kind of fault that a replay would miss.

The op's schema determines which probes it gets.
"""

from collections.abc import Iterator
from itertools import count
from math import ceil
from typing import NamedTuple

import numpy as np

from ttsconform.fixtures.ops.graph import BLOCKS, Graph, WeightType
from ttsconform.fixtures.ops.resizing import (
    get_input_length,
    get_input_shapes,
    reshape_inputs,
    resize_axis,
    resize_channels,
    resize_length,
)
from ttsconform.fixtures.ops.schemas import Axis
from ttsconform.fixtures.ops.seeding import get_reduction_length
from ttsconform.fixtures.ops.sources import Positions, Seeded, Source, create_given_source
from ttsconform.suites.cases.tiers import ALL_WEIGHT_TYPES, Tier
from ttsconform.suites.cases.workload import Workload

EXACT_TERM_COUNT = 32  # small enough that every partial sum is an exact integer even in bf16
GRID_LIMIT = 65_535  # CUDA's grid size in y and z, and the minimum that Vulkan must allow in x
LONG_LENGTH = 262_147  # a prime: over a million values in four channels, and a partial last tile of any size
LONG_F16_LENGTH = 8209  # a prime, four times past the range in which f16 represents every integer
LONG_CHANNEL_COUNT = 4
ONE_ROW_WEIGHT_SHAPE = (7168, 4096)  # large enough that bandwidth, and not launch overhead, sets the time
MILLION_SIDE_LENGTH = 1031
MILLION_TERM_COUNT = 64
UNIFORM_KEY_COUNT = 1024
ONE_SIDED_ROW_COUNT = 33  # the errors within a row are correlated, so an average needs many rows
MULTI_ROW_COUNT = 9  # selects an engine's kernel for many rows, and is not a multiple of a tile
FAR_POSITION = 4099
CANCELLATION_ROWS = {"offset": [40000.0, 40001.0, 40002.0, 40003.0], "constant": [1234.0] * 256}


class Probe(NamedTuple):
    """One probe. The flags become the `Case` fields of the same names."""

    kind: str
    weight_type: WeightType
    workload: Workload
    is_exact: bool = False
    has_true_widths: bool = False
    is_shared_across_models: bool = False


def generate_probes(graph: Graph, tier: Tier) -> Iterator[Probe]:
    """Yield the probes of a single-node `graph` with f32 weights."""
    (node,) = graph.nodes
    schema = node.schema
    if schema.is_matrix_product:
        yield from _generate_exact_probes(graph, tier)
    if schema.is_linear:
        yield from _generate_large_product_probes(graph)
        yield from _generate_one_sided_probes(graph)
    if schema.is_attention:
        yield from _generate_attention_probes(graph)
    if schema.has_long_probe and _can_be_signal(graph):
        yield from _generate_long_probes(graph, tier)
    for kind, spread in schema.probe_spreads.items():
        yield Probe(kind, "f32", Workload(graph, {node.inputs[0]: Seeded(1, spread=spread)}))
    if schema.subtracts_mean:
        yield from _generate_cancellation_probes(graph)
    if "positions" in node.roles and not schema.indexes_cache:
        yield Probe("far", "f32", Workload(graph, {node.roles["positions"]: Positions(FAR_POSITION)}))


def _generate_cancellation_probes(graph: Graph) -> Iterator[Probe]:
    """A one-pass variance, E[x^2] - mean^2, can come out negative on these rows, and give NaN."""
    (node,) = graph.nodes
    for kind, row in CANCELLATION_ROWS.items():
        shapes = {role: (1, len(row)) if role == "x" else (len(row),) for role in node.roles}
        sources = {node.roles["x"]: create_given_source(np.array([row]))}
        yield Probe(kind, "f32", Workload(reshape_inputs(graph, shapes), sources))


def _can_be_signal(graph: Graph) -> bool:
    """A vector that is broadcast along the last axis means that this axis holds features, not time."""
    return graph.nodes[0].schema.has_signal_layout or len(set(get_input_shapes(graph).values())) == 1


def _generate_large_product_probes(graph: Graph) -> Iterator[Probe]:
    if get_input_length(graph) == 1:
        output_channels, input_channels = ONE_ROW_WEIGHT_SHAPE
        wide_graph = resize_channels(graph, input_channels, output_channels)
        for weight_type in ALL_WEIGHT_TYPES:
            workload = Workload(wide_graph.with_weight_type(weight_type))
            yield Probe("one-row", weight_type, workload, has_true_widths=True, is_shared_across_models=True)
    # A length sweep samples its large outputs; this probe checks each of a million elements.
    square_graph = resize_length(
        resize_channels(graph, MILLION_TERM_COUNT, MILLION_SIDE_LENGTH), MILLION_SIDE_LENGTH
    )
    yield Probe("million", "f32", Workload(square_graph))


def _generate_one_sided_probes(graph: Graph) -> Iterator[Probe]:
    """Under weights of one sign, biased rounding of the activations accumulates and unbiased does not."""
    (node,) = graph.nodes
    variant = resize_length(graph, ONE_SIDED_ROW_COUNT).with_weight_type("q8_0")
    if variant.get_weight_type(node) == "q8_0":
        positive_weight = Seeded(1, spread=0.01, mean=0.02)
        yield Probe("one-sided", "q8_0", Workload(variant, {node.roles["weight"]: positive_weight}))


def _resize_attention(graph: Graph, row_count: int, key_count: int) -> Graph:
    cache_shape = (key_count, get_input_shapes(graph)["k"][1])
    return reshape_inputs(resize_length(graph, row_count), {"k": cache_shape, "v": cache_shape})


def _generate_attention_probes(graph: Graph) -> Iterator[Probe]:
    (node,) = graph.nodes
    if window := node.attrs["window"]:
        yield Probe(
            "window", "f32", Workload(_resize_attention(graph, MULTI_ROW_COUNT, key_count=window + 5))
        )
        return
    # With equal scores and sparse signs the sum is of integers, so a dropped key shows under any contract.
    sources: dict[str, Source] = {
        node.roles["q"]: Seeded(1, spread=0),
        node.roles["v"]: Seeded(2, spread=EXACT_TERM_COUNT / UNIFORM_KEY_COUNT, kind="signs"),
    }
    for kind, row_count in (("uniform-one-row", 1), ("uniform", MULTI_ROW_COUNT)):
        yield Probe(kind, "f32", Workload(_resize_attention(graph, row_count, UNIFORM_KEY_COUNT), sources))


def _generate_exact_probes(graph: Graph, tier: Tier) -> Iterator[Probe]:
    """Sparse signs sum to integers, so a dropped term shows however wide the contract is."""
    (node,) = graph.nodes
    # Engines have one kernel for a single row and another for many.
    kind = "exact-one-row" if node.schema.is_linear and get_input_length(graph) == 1 else "exact"
    if node.schema.is_convolution:
        # An unpadded kernel may be longer than MULTI_ROW_COUNT.
        resized_graphs = (resize_axis(graph, Axis.LENGTH, MULTI_ROW_COUNT * 2**power) for power in count())
        graph = next(filter(None, resized_graphs))
    for weight_type in tier.weight_types:
        variant = graph.with_weight_type(weight_type)
        if variant.get_weight_type(node) != weight_type:
            continue
        yield Probe(kind, weight_type, Workload(variant, create_exact_sources(variant)), is_exact=True)


def create_exact_sources(graph: Graph) -> dict[str, Source]:
    """Return signs for a one-node matrix product, so sparse that no format rounds a partial sum."""
    (node,) = graph.nodes
    sources: dict[str, Source] = dict.fromkeys(node.inputs, Seeded(2, kind="signs"))
    # A 4-bit block that spans -1 to 1 has no level at zero, so K-quant weights must be dense.
    sparse_role = "x" if BLOCKS[graph.get_weight_type(node)].value_count > 32 else "weight"
    density = min(1.0, EXACT_TERM_COUNT / get_reduction_length(graph, node))
    sources[node.roles[sparse_role]] = Seeded(1, spread=density, kind="signs")
    return sources


def _generate_long_probes(graph: Graph, tier: Tier) -> Iterator[Probe]:
    (node,) = graph.nodes
    schema = node.schema
    narrow_graph = resize_channels(graph, LONG_CHANNEL_COUNT, LONG_CHANNEL_COUNT)

    def create_probe(length: int, weight_type: WeightType) -> Probe:
        input_length = ceil(length / schema.get_upsampling_factor(node.attrs))
        long_graph = resize_length(narrow_graph, input_length).with_weight_type(weight_type)
        return Probe(f"length-{length}", weight_type, Workload(long_graph))

    # An upsampling op cannot produce an exact length, so it is not probed on each side of the grid limit.
    if schema.is_convolution and not schema.is_upsampling:
        yield create_probe(GRID_LIMIT, "f32")
        yield create_probe(GRID_LIMIT + 1, "f32")
    yield create_probe(LONG_LENGTH, "f32")
    if schema.is_convolution and "f16" in tier.weight_types:
        yield create_probe(LONG_F16_LENGTH, "f16")
