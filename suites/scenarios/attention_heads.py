"""Attention in the head shapes by which engines choose between their flash and plain kernels."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from ttsconform.fixtures.ops.graph import Graph
from ttsconform.fixtures.ops.resizing import reshape_inputs
from ttsconform.suites.cases.tiers import Tier
from ttsconform.suites.cases.workload import Workload
from ttsconform.suites.execution.scenario_session import ScenarioCase
from ttsconform.suites.scenarios.recorded_stage import RecordedStage, create_op_case


class HeadLayout(NamedTuple):
    """The size of a head, and the number of query heads that share one key head."""

    head_dim: int
    group_size: int


KV_HEAD_COUNT = 2
KEY_COUNT = 70
QUERY_COUNTS = (1, 19)
HEAD_LAYOUTS = (
    HeadLayout(head_dim=128, group_size=2),
    HeadLayout(head_dim=48, group_size=5),  # few engines have a flash kernel for 48
    HeadLayout(head_dim=64, group_size=1),
    HeadLayout(head_dim=64, group_size=4),
    HeadLayout(head_dim=128, group_size=5),
    HeadLayout(head_dim=32, group_size=1),
)


def generate_cases(decoder: RecordedStage, tier: Tier) -> Iterator[ScenarioCase]:
    """Yield the `heads` case, and its variant for each runner mode that changes attention."""
    layouts = HEAD_LAYOUTS[: tier.select_value(2, 4, 6)]
    for node in decoder.find_largest_nodes(lambda node: node.op == "attention"):
        create_case = partial(create_op_case, decoder.golden.manifest, decoder.name, node.op)
        build_workloads = partial(_build_workloads, decoder.graph.extract_node(node), layouts)
        yield create_case("heads", build_workloads)
        yield create_case("heads-plain", build_workloads, mode="plain-attention")
        yield create_case("heads-f16", build_workloads, mode="f16-cache")


def _build_workloads(graph: Graph, layouts: Sequence[HeadLayout]) -> Iterator[Workload]:
    for head_dim, group_size in layouts:
        cache_shape = (KEY_COUNT, KV_HEAD_COUNT * head_dim)
        label = f"with heads of {head_dim} in groups of {group_size}"
        for query_count in QUERY_COUNTS:
            shapes = {
                "q": (query_count, group_size * KV_HEAD_COUNT * head_dim),
                "k": cache_shape,
                "v": cache_shape,
                "positions": (query_count,),
            }
            yield Workload(reshape_inputs(graph, shapes, head_dim=head_dim), label=label)
