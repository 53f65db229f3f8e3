"""Lists the cases of a golden that holds an ONNX file."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

from onnx import NodeProto, TensorProto

from ttsconform.fixtures.native.onnx.model import STAGE_NAME, OnnxModel
from ttsconform.fixtures.ops.graph import Graph
from ttsconform.golden.store import Golden
from ttsconform.suites.cases import catalog
from ttsconform.suites.cases.case_types import Case
from ttsconform.suites.cases.tiers import Tier
from ttsconform.suites.cases.workload import Workload
from ttsconform.suites.native.onnx.engine import summarize_nodes
from ttsconform.suites.native.onnx.history_case import HistoryCase
from ttsconform.suites.native.onnx.op_case import OpTypeCase
from ttsconform.suites.native.onnx.recording import read_recording
from ttsconform.suites.native.onnx.variant_case import VariantCase
from ttsconform.suites.native.onnx.whole_case import WholeGraphCase

WEIGHT_TYPE_NAMES: dict[int, str] = {
    TensorProto.FLOAT: "f32",
    TensorProto.FLOAT16: "f16",
    TensorProto.BFLOAT16: "bf16",
    TensorProto.INT8: "int8",
    TensorProto.UINT8: "int8",
}


def generate_cases(golden: Golden, tier: Tier) -> list[Case]:
    """Return a case for each op type, the cases of the whole graph, and the golden's portable cases."""
    recording = read_recording(golden)
    model = recording.model
    common: dict[str, Any] = {
        "manifest": golden.manifest,
        "stage": STAGE_NAME,
        "weight_type": _find_weight_type(model),
        "recording": recording,
    }
    first_nodes = {node.op_type: node for node in reversed(model.nodes)}
    cases: list[Case] = [
        OpTypeCase(
            op=op,
            node_name=f"all-{op}",
            call_count=count,
            build_workloads=partial(_describe_nodes, [first_nodes[op]]),
            **common,
        )
        for op, count in Counter(node.op_type for node in model.nodes).items()
    ]
    common |= {"op": None, "build_workloads": partial(_describe_nodes, model.nodes)}
    feed_count = len(recording.feeds)
    for index in range(feed_count):
        suffix = f"-{index + 1}" if feed_count > 1 else ""
        cases.append(WholeGraphCase(node_name=f"whole{suffix}", feed_index=index, **common))
        if recording.original:
            cases.append(
                VariantCase(
                    node_name=f"against{suffix}", original=recording.original, feed_index=index, **common
                )
            )
    if feed_count > 1:
        cases.append(HistoryCase(node_name="history", **common))
    return cases + catalog.generate_cases(golden, tier)


def _describe_nodes(nodes: Sequence[NodeProto]) -> list[Workload]:
    summaries = summarize_nodes(nodes)
    return [Workload(Graph({}, {}, summaries, (summaries[-1].output,), "onnx"))]


def _find_weight_type(model: OnnxModel) -> str:
    """Return the type of most of the model's weights."""
    value_counts: Counter[str] = Counter({"f32": 0})
    for tensor in model.proto.graph.initializer:
        if tensor.data_type in WEIGHT_TYPE_NAMES:
            value_counts[WEIGHT_TYPE_NAMES[tensor.data_type]] += prod(tensor.dims)
    return value_counts.most_common(1)[0][0]
