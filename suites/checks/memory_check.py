"""Decides from measurements whether a backend leaks memory or holds too much for a graph."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

from ttsconform.fixtures.ops.graph import Graph
from ttsconform.runners.protocol import MemoryUsage

type MemoryKind = Literal["host", "device"]

KIB = 2**10
MIB = 2**20
MEMORY_KINDS: tuple[MemoryKind, ...] = ("host", "device")

# A leak must appear in every round. A cache that fills, or a pool that grows once, does not.
LEAK_ROUND_COUNT = 6
MAX_GROWTH_BYTES_PER_CALL = 8 * KIB  # at 12.5 calls per second, 370 MB per hour
MAX_GROWTH_BYTES_PER_SHAPE = 64 * KIB

MAX_SMALL_ACTIVATION_BYTES = 8 * MIB  # 16 copies, as im2col may make, fit the least buffer that Vulkan allows
MEMORY_CEILING_FACTOR = 8
MEMORY_CEILING_MARGIN_BYTES = 128 * MIB


def list_growing_memory_kinds(
    samples: Sequence[MemoryUsage], max_round_growth_bytes: int
) -> list[MemoryKind]:
    """Return the kinds of memory that grew by over `max_round_growth_bytes` between all adjacent samples."""
    return [
        kind
        for kind in MEMORY_KINDS
        if all(
            _get_bytes(after, kind) - _get_bytes(before, kind) > max_round_growth_bytes
            for before, after in pairwise(samples)
        )
    ]


def describe_leak(
    samples: Sequence[MemoryUsage], kind: MemoryKind, iteration_count: int, unit: str, max_growth_bytes: int
) -> str:
    """Describe the growth of one `kind` of memory over `samples`, which are one round apart.

    A round has `iteration_count` iterations, `unit` names one, and `max_growth_bytes` is the limit for one.
    """
    round_count = len(samples) - 1
    start_bytes = _get_bytes(samples[0], kind)
    end_bytes = _get_bytes(samples[-1], kind)
    growth_bytes = (end_bytes - start_bytes) / (round_count * iteration_count)
    return (
        f"{kind} memory grows by {growth_bytes / KIB:,.0f} KiB per {unit}, "
        f"in each of {round_count} rounds of {iteration_count}: "
        f"from {start_bytes / MIB:,.1f} to {end_bytes / MIB:,.1f} MiB. "
        f"The limit is {max_growth_bytes // KIB} KiB"
    )


def compute_memory_ceiling_bytes(graph: Graph) -> int:
    """Compute the most memory that `graph` may add, from all its tensors and attention scores at once."""
    tensor_bytes = sum(spec.nbytes for spec in graph.specs.values())
    # Attention costs 4 * head_dim FLOPs per score, and a score takes 4 bytes.
    score_bytes = sum(
        graph.compute_work(node).flops // node.attrs["head_dim"]
        for node in graph.nodes
        if node.op == "attention"
    )
    return int(MEMORY_CEILING_FACTOR * (tensor_bytes + score_bytes) + MEMORY_CEILING_MARGIN_BYTES)


def describe_excess_memory(
    added_bytes: int, ceiling_bytes: int, row_count: int, baseline_row_count: int
) -> str:
    """Describe a prefill of `row_count` rows that holds `added_bytes` more than the baseline prefill."""
    return (
        f"at {row_count:,} rows it holds {added_bytes / MIB:,.0f} MiB more than at {baseline_row_count:,}, "
        f"over the ceiling of {ceiling_bytes / MIB:,.0f} MiB ({MEMORY_CEILING_FACTOR} times all its tensors "
        f"and attention scores, plus {MEMORY_CEILING_MARGIN_BYTES // MIB} MiB)"
    )


def _get_bytes(usage: MemoryUsage, kind: MemoryKind) -> int:
    return usage.host_bytes if kind == "host" else usage.device_bytes


def has_small_activations(graph: Graph) -> bool:
    """Whether any healthy engine that holds the weights of `graph` also has the memory to run it."""
    activation_bytes = [spec.nbytes for name, spec in graph.specs.items() if name not in graph.weights]
    return max(activation_bytes) <= MAX_SMALL_ACTIVATION_BYTES
