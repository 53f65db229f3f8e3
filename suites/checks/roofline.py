"""Latency ceilings, relative to a device's measured rates. docs/latency.md gives the reasons."""

from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from ttsconform.fixtures.ops.graph import Graph, Node
from ttsconform.suites.results.formatting import format_duration

OP_FACTOR = 30
STAGE_FACTOR = 10
ONE_ROW_FACTOR = 8
SIBLING_FACTOR = 3
COLD_FACTOR = 2
# A time below these minimums does not matter to a user, and cannot be measured repeatably.
MIN_CEILING_SECONDS = 2e-3
MIN_NARROW_CEILING_SECONDS = 10e-3
MIN_ONE_ROW_CEILING_SECONDS = 0.25e-3
MIN_EXACT_PROBE_CEILING_SECONDS = 0.1  # an exact probe checks values; length sweeps check speed
MIN_BANDWIDTH_BOUND_FLOPS = 2**25  # a smaller one-row product is dominated by its launch
# The measured launch cost is clamped, so that a slow launch cannot raise its own ceiling.
MIN_LAUNCH_SECONDS = 10e-6
MAX_LAUNCH_SECONDS = 250e-6
FIRST_CALL_SECONDS = 0.5
NEW_SHAPE_SECONDS = 0.25
# The most that other load on the machine can add to a time.
CONTENTION_FACTOR = 10
CONTENTION_SECONDS = 0.2
CONTENTION_SECONDS_PER_NODE = 0.05


@dataclass(frozen=True)
class DeviceRates:
    """A device's matrix product rate, copy rate and cost of one kernel launch."""

    flops_per_second: float
    bytes_per_second: float
    launch_seconds: float


class Ceiling(NamedTuple):
    """A time limit, and how it was derived."""

    seconds: float
    reason: str

    def __str__(self) -> str:
        return f"the ceiling of {format_duration(self.seconds)} ({self.reason})"


def compute_roofline_seconds(graph: Graph, rates: DeviceRates) -> float:
    """Return the time of `graph` if each node's FLOPs and bytes ran at `rates`."""
    launch_seconds = min(max(rates.launch_seconds, MIN_LAUNCH_SECONDS), MAX_LAUNCH_SECONDS)
    return sum(
        launch_seconds + work.flops / rates.flops_per_second + work.nbytes / rates.bytes_per_second
        for work in map(graph.compute_work, graph.nodes)
    )


def compute_roofline_ceiling(graph: Graph, rates: DeviceRates, has_true_widths: bool) -> Ceiling:
    """Return the limit for a warm run of `graph`: a multiple of its roofline, with a minimum."""
    factor = OP_FACTOR
    min_seconds = MIN_CEILING_SECONDS
    if not has_true_widths:
        min_seconds = MIN_NARROW_CEILING_SECONDS
    elif len(graph.nodes) > 1:
        factor = STAGE_FACTOR
    elif _is_one_row_product(graph, graph.nodes[0]):
        factor = ONE_ROW_FACTOR
        if graph.compute_work(graph.nodes[0]).flops >= MIN_BANDWIDTH_BOUND_FLOPS:
            min_seconds = MIN_ONE_ROW_CEILING_SECONDS
    roofline_seconds = compute_roofline_seconds(graph, rates)
    roofline_text = format_duration(roofline_seconds)
    if factor * roofline_seconds < min_seconds:
        return Ceiling(min_seconds, f"the least time that matters; its roofline is {roofline_text}")
    return Ceiling(factor * roofline_seconds, f"{factor} times its roofline of {roofline_text}")


def compute_sibling_ceiling(sibling_name: str, sibling_seconds: float) -> Ceiling:
    """Return the limit set by another backend of the same engine on the same workload."""
    return Ceiling(
        SIBLING_FACTOR * sibling_seconds + MIN_CEILING_SECONDS,
        f"{SIBLING_FACTOR} times the {format_duration(sibling_seconds)} of {sibling_name}",
    )


def compute_cold_ceiling(warm_seconds: float, is_new_shape: bool) -> Ceiling:
    """Return the limit for a first call. `is_new_shape` says that the op already ran at another size."""
    setup_seconds = NEW_SHAPE_SECONDS if is_new_shape else FIRST_CALL_SECONDS
    return Ceiling(
        COLD_FACTOR * warm_seconds + setup_seconds,
        f"twice the warm {format_duration(warm_seconds)}, plus {format_duration(setup_seconds)}",
    )


def compute_max_contended_seconds(seconds: float, graph: Graph) -> float:
    """Return the most that `seconds` can grow to under load, where each kernel may wait for a core."""
    return CONTENTION_FACTOR * seconds + CONTENTION_SECONDS + CONTENTION_SECONDS_PER_NODE * len(graph.nodes)


def _is_one_row_product(graph: Graph, node: Node) -> bool:
    return node.schema.is_linear and prod(graph.specs[node.output].shape[:-1]) == 1
