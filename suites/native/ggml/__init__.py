"""The cases of a recorded ggml program: see docs/ggml-programs.md."""

from functools import partial

from ttsconform.fixtures.native.ggml.graph import GgmlGraph, summarize_graph
from ttsconform.fixtures.native.ggml.oracle import has_oracle
from ttsconform.golden.foreign.ggml.trace_file import RecordedGraph, read_graphs
from ttsconform.golden.store import Golden
from ttsconform.suites.cases.case_types import Case
from ttsconform.suites.cases.tiers import Tier
from ttsconform.suites.cases.workload import Workload
from ttsconform.suites.native.ggml.graph_case import GraphCase, add_discontinuous_outputs
from ttsconform.suites.native.ggml.node_case import NodeCase


def generate_cases(golden: Golden, tier: Tier) -> list[Case]:
    """Return a case for each distinct node and each whole graph of `golden`, whatever the tier."""
    return [
        _create_graph_case(golden, recording) if recording.is_whole else _create_node_case(golden, recording)
        for recording in read_graphs(golden.directory)
    ]


def _create_node_case(golden: Golden, recording: RecordedGraph) -> NodeCase:
    graph = recording.graph
    node = graph.tensors[-1]
    return NodeCase(
        manifest=golden.manifest,
        stage=recording.stage,
        op=node.op,
        node_name=recording.name,
        kind="native" if has_oracle(node) else "cpu-reference",
        weight_type=graph.tensors[node.sources[0]].type if node.sources else node.type,
        call_count=recording.call_count,
        build_workloads=partial(_build_workloads, graph),
        cpu_output=recording.cpu_output,
    )


def _create_graph_case(golden: Golden, recording: RecordedGraph) -> GraphCase:
    weights = [tensor for tensor in recording.graph.tensors if tensor.is_weight]
    return GraphCase(
        manifest=golden.manifest,
        stage=recording.stage,
        op=None,
        node_name=recording.name,
        weight_type=max(weights, key=lambda tensor: tensor.nbytes).type if weights else "f32",
        build_workloads=lambda: _build_workloads(add_discontinuous_outputs(recording.graph)),
    )


def _build_workloads(graph: GgmlGraph) -> list[Workload]:
    return [Workload(summarize_graph(graph))]
