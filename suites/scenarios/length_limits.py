"""Runs one op on both sides of each length limit that kernels are known to have, and on a batch."""

from collections.abc import Iterator, Sequence
from functools import partial
from math import ceil

from ttsconform.fixtures.ops.graph import Graph, Node
from ttsconform.fixtures.ops.resizing import resize_batch, resize_channels, resize_length
from ttsconform.fixtures.ops.schemas import CONVOLUTIONS
from ttsconform.suites.cases.probes import GRID_LIMIT
from ttsconform.suites.cases.tiers import Tier
from ttsconform.suites.cases.workload import Workload
from ttsconform.suites.execution.scenario_session import ScenarioCase
from ttsconform.suites.scenarios.recorded_stage import RecordedStage, create_op_case

TWO_MINUTES_SAMPLE_COUNT = 2_880_000  # at 24 kHz
# Two minutes in this many channels need more than 65,535 workgroups of 256 threads.
WORKGROUP_LIMIT_CHANNEL_COUNT = 6
SAMPLE_RATE_OPS = (*CONVOLUTIONS, "snake", "transpose")  # their length can be a number of audio samples


def generate_cases(vocoder: RecordedStage, tier: Tier) -> Iterator[ScenarioCase]:
    """Yield `tails`, `batch`, `grid-limit` and `two-minutes` for the vocoder's largest node of each op."""
    tile_sizes = tier.select_value((64,), (64, 256), (16, 32, 64, 128, 256, 1024))
    offsets = tier.select_value((-1, 1), (-1, 0, 1), (-1, 0, 1))
    tail_lengths = [tile_size + offset for tile_size in tile_sizes for offset in offsets]
    for node in vocoder.find_largest_nodes(_has_tiled_kernel):
        graph = vocoder.graph.extract_node(node)
        create_case = partial(create_op_case, vocoder.golden.manifest, vocoder.name, node.op)
        yield create_case("tails", partial(_build_tail_workloads, graph, tail_lengths))
        if node.op != "transpose":
            yield create_case("batch", partial(_build_batch_workloads, graph))
        if node.op in tier.select_value(("transpose",), SAMPLE_RATE_OPS, SAMPLE_RATE_OPS):
            build_workloads = partial(
                _build_long_workloads, graph, channel_count=2, sample_counts=[GRID_LIMIT, GRID_LIMIT + 1]
            )
            yield create_case("grid-limit", build_workloads)
        if node.op in tier.select_value(("transpose",), ("transpose", "snake"), SAMPLE_RATE_OPS):
            build_workloads = partial(
                _build_long_workloads,
                graph,
                channel_count=tier.select_value(1, 1, WORKGROUP_LIMIT_CHANNEL_COUNT),
                sample_counts=[TWO_MINUTES_SAMPLE_COUNT],
            )
            yield create_case("two-minutes", build_workloads)


def _has_tiled_kernel(node: Node) -> bool:
    # GELU represents the element-wise ops.
    return node.op in (*SAMPLE_RATE_OPS, "gelu") or node.schema.is_linear or node.schema.is_normalization


def _build_tail_workloads(graph: Graph, lengths: Sequence[int]) -> list[Workload]:
    return [Workload(resize_length(graph, length), label=f"at a length of {length:,}") for length in lengths]


def _build_batch_workloads(graph: Graph) -> list[Workload]:
    return [Workload(resize_batch(graph, 2), label="on a batch of two")]


def _build_long_workloads(
    graph: Graph, channel_count: int, sample_counts: Sequence[int]
) -> Iterator[Workload]:
    """Yield a workload whose output has each of `sample_counts` samples.

    Where a stride does not divide a count, it is rounded so that it stays on its side of GRID_LIMIT.
    """
    (node,) = graph.nodes
    narrow_graph = resize_channels(graph, channel_count, channel_count)
    stride = node.schema.get_upsampling_factor(node.attrs)
    for sample_count in sample_counts:
        length = ceil(sample_count / stride) if sample_count > GRID_LIMIT else sample_count // stride
        yield Workload(resize_length(narrow_graph, length), label=f"at {length * stride:,} samples")
        if node.op == "transpose":  # either of its axes can be the long one
            tall_graph = resize_length(resize_channels(graph, sample_count, sample_count), channel_count)
            yield Workload(tall_graph, label=f"at {sample_count:,} rows")
