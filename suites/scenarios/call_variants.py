"""Single ops through the alternative calls that engines make for them. Each variant is a runner mode."""

from collections.abc import Iterator
from functools import partial

from ttsconform.fixtures.ops.graph import Graph, Node, Spec
from ttsconform.suites.cases.workload import Workload
from ttsconform.suites.execution.scenario_session import ScenarioCase
from ttsconform.suites.scenarios.recorded_stage import RecordedStage, create_op_case

CHANNEL_COUNT = 24
SIGNAL_LENGTHS = (1, 67)
KERNEL_SIZE = 7
UPSAMPLING_STRIDES = (3, 8)
HEAD_DIM = 128
HEAD_COUNT = 8
KEY_COUNT = 256
QUERY_COUNTS = (1, 4)


def generate_cases(stage: RecordedStage) -> Iterator[ScenarioCase]:
    """Yield the convolution and snake variants for a vocoder, and `cache-view` for a decoder."""
    create_case = partial(create_op_case, stage.golden.manifest, stage.name)
    ops = {node.op for node in stage.graph.nodes}
    if stage.is_decoder and "attention" in ops:
        yield create_case("attention", "cache-view", _build_attention_workloads, mode="cache-view")
    if not stage.is_vocoder:
        return
    if "conv_transpose1d" in ops:
        yield create_case("conv_transpose1d", "col2im", _build_upsampling_workloads, mode="col2im")
    if "snake" in ops:
        yield create_case("snake", "unfused-snake", _build_snake_workloads, mode="unfused-snake")
    if "conv1d" in ops:
        for name, build_workloads in (
            ("stock-conv1d", partial(_build_conv1d_workloads, groups=1)),
            ("stock-conv1d-batch", partial(_build_conv1d_workloads, groups=1, batch_shape=(2,))),
            ("stock-depthwise", partial(_build_conv1d_workloads, groups=CHANNEL_COUNT)),
        ):
            yield create_case("conv1d", name, build_workloads, weight_type="f16", mode="stock-conv1d")


def _build_attention_workloads() -> Iterator[Workload]:
    width = HEAD_COUNT * HEAD_DIM
    for query_count in QUERY_COUNTS:
        inputs = {
            "q": Spec((query_count, width)),
            "k": Spec((KEY_COUNT, width)),
            "v": Spec((KEY_COUNT, width)),
            "positions": Spec((query_count,), "i32"),
        }
        graph = _build_graph("attention", inputs, {}, head_dim=HEAD_DIM, window=0)
        yield Workload(graph, label=f"with {query_count} queries")


def _build_upsampling_workloads() -> Iterator[Workload]:
    for stride in UPSAMPLING_STRIDES:
        weights = {"weight": Spec((CHANNEL_COUNT, CHANNEL_COUNT // 2, 2 * stride))}
        attrs = {"stride": stride, "groups": 1, "trim_left": 0, "trim_right": stride}
        for length in SIGNAL_LENGTHS:
            graph = _build_graph("conv_transpose1d", {"x": Spec((CHANNEL_COUNT, length))}, weights, **attrs)
            yield Workload(graph, label=f"with a stride of {stride} on {length} steps")


def _build_snake_workloads() -> Iterator[Workload]:
    weights = dict.fromkeys(("frequency", "gain"), Spec((CHANNEL_COUNT,)))
    for length in SIGNAL_LENGTHS:
        graph = _build_graph("snake", {"x": Spec((CHANNEL_COUNT, length))}, weights)
        yield Workload(graph, label=f"on {length} steps")


def _build_conv1d_workloads(groups: int, batch_shape: tuple[int, ...] = ()) -> Iterator[Workload]:
    weights = {"weight": Spec((CHANNEL_COUNT, CHANNEL_COUNT // groups, KERNEL_SIZE), "f16")}
    attrs = {"stride": 1, "dilation": 1, "groups": groups, "pad_left": KERNEL_SIZE - 1, "pad_right": 0}
    for length in SIGNAL_LENGTHS:
        graph = _build_graph("conv1d", {"x": Spec((*batch_shape, CHANNEL_COUNT, length))}, weights, **attrs)
        yield Workload(graph, label=f"on {length} steps")


def _build_graph(op: str, inputs: dict[str, Spec], weights: dict[str, Spec], **attrs: int) -> Graph:
    return Graph(inputs, weights, (Node(op, (*inputs, *weights), "y", dict(attrs)),), ("y",))
