"""Records a ggml program as a golden: each weight once, one call of each signature, a few whole graphs."""

import re
from collections import Counter
from collections.abc import Hashable, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from ttsconform.fixtures.errors import InputError
from ttsconform.fixtures.native.ggml.graph import GgmlGraph, extract_subgraph
from ttsconform.fixtures.native.ggml.oracle import has_oracle
from ttsconform.fixtures.native.ggml.tensor import NO_TENSOR, Extent, Tensor
from ttsconform.golden.foreign.ggml.trace_file import DATA_FILE_NAME, DataWriter, RecordedGraph, write_graphs
from ttsconform.golden.foreign.ggml.tracing import LiveGraph, trace_program
from ttsconform.golden.format import NativeRecording
from ttsconform.golden.recording.native_manifest import write_native_manifest
from ttsconform.golden.recording.staging import create_staging_directory

MAX_WHOLE_GRAPHS_PER_STAGE = 3
VECTOR_BYTES = 16  # a view that is not aligned to this may select another kernel


class RecordingSummary(NamedTuple):
    """What a recording holds, and the ggml that the program used."""

    description: str
    library_directory: str  # empty if ggml is linked statically


class ProgramRecorder:
    """Collects the distinct nodes and graphs of one run. A stage is the graphs with one sequence of ops."""

    def __init__(self, writer: DataWriter) -> None:
        self.recordings: dict[Hashable, RecordedGraph] = {}
        self.node_counts: Counter[str] = Counter()
        self._writer = writer
        self._stages: dict[Hashable, str] = {}
        self._recording_counts: Counter[tuple[str, bool]] = Counter()
        self._weight_extents: dict[Hashable, tuple[Extent, ...]] = {}

    def record_graph(self, live: LiveGraph) -> None:
        """Record whatever is new in `live`, whose first node has not been computed yet."""
        indices = [index for index in live.node_indices if live.tensors[index].is_computing]
        if not indices:
            return
        ops = tuple(live.tensors[index].op for index in indices)
        stage = self._stages.setdefault(ops, f"graph{len(self._stages) + 1}")
        self.node_counts[stage] += len(indices)
        keys = [(stage, _compute_signature(live.tensors, index)) for index in indices]
        graph_key = tuple(keys)
        if graph_key in self.recordings:
            self.recordings[graph_key].call_count += 1
        elif len(indices) > 1 and self._recording_counts[stage, True] < MAX_WHOLE_GRAPHS_PER_STAGE:
            graph = self._capture_subgraph(live, live.node_indices)
            self._add_recording(graph_key, RecordedGraph(stage, "whole", graph, is_whole=True))
        for index, key in zip(indices, keys, strict=True):
            if key in self.recordings:
                self.recordings[key].call_count += 1
            else:
                self._add_recording(key, self._capture_node(live, index, stage))

    def _add_recording(self, key: Hashable, recording: RecordedGraph) -> None:
        group = (recording.stage, recording.is_whole)
        self._recording_counts[group] += 1
        recording.name = f"{recording.name}-{self._recording_counts[group]}"
        self.recordings[key] = recording

    def _capture_node(self, live: LiveGraph, index: int, stage: str) -> RecordedGraph:
        live.compute_nodes(index)
        graph = self._capture_subgraph(live, [index])
        node = live.tensors[index]
        name = next((tensor.name for tensor in graph.tensors if tensor.is_weight), node.name)
        recording = RecordedGraph(stage, _sanitize_name(name, "node"), graph)
        if not has_oracle(node):
            live.compute_nodes(index + 1)
            recording.cpu_output = self._writer.store_nonzero_chunks(live.read_bytes(index))
        return recording

    def _capture_subgraph(self, live: LiveGraph, nodes: Sequence[int]) -> GgmlGraph:
        tensors, live_indices = extract_subgraph(live.tensors, nodes)
        for index, tensor in enumerate(tensors):
            if tensor.is_leaf:
                tensors[index] = replace(tensor, extents=self._store_leaf(live, live_indices[index]))
        graph = GgmlGraph(tuple(tensors), (), live.commit)
        return replace(graph, outputs=_select_outputs(graph))

    def _store_leaf(self, live: LiveGraph, index: int) -> tuple[Extent, ...]:
        tensor = live.tensors[index]
        if not tensor.is_weight:
            return self._writer.store_nonzero_chunks(live.read_bytes(index))
        key = (live.data_addresses[index], tensor)
        if key not in self._weight_extents:
            self._weight_extents[key] = self._writer.append_bytes(live.read_bytes(index))
        return self._weight_extents[key]


def record_program(argv: Sequence[str], output_directory: Path) -> RecordingSummary:
    """Run `argv` on its CPU backend, and write its golden to `output_directory`."""
    with create_staging_directory(output_directory) as directory:
        data_path = directory / DATA_FILE_NAME
        with data_path.open("wb") as data_file, closing(trace_program(argv)) as live_graphs:
            recorder = ProgramRecorder(DataWriter(data_file))
            for live in live_graphs:
                recorder.record_graph(live)
        recordings = list(recorder.recordings.values())
        if not recordings:
            raise InputError(f"the graphs of {argv[0]} have no computing node")
        write_graphs(directory, recordings)
        native_recording = NativeRecording("ggml", dict(recorder.node_counts))
        write_native_manifest(directory, get_model_name(argv), native_recording)
        whole_count = sum(recording.is_whole for recording in recordings)
        description = (
            f"Recorded {recorder.node_counts.total():,} computing nodes as "
            f"{len(recordings) - whole_count:,} distinct calls and {whole_count} whole graphs: "
            f"{data_path.stat().st_size / 1e6:,.0f} MB in {output_directory}"
        )
    return RecordingSummary(description, live.library_path and str(Path(live.library_path).parent))


def get_model_name(argv: Sequence[str]) -> str:
    """Return the name under which the program `argv` appears in ids."""
    return _sanitize_name(Path(argv[0]).name, "program")


def _sanitize_name(name: str, default: str) -> str:
    """Return the characters of `name` that a case's id may hold, or `default` if there are none."""
    return re.sub(r"[^\w.-]+", "_", name, flags=re.ASCII).strip("_.-") or default


def _compute_signature(tensors: Sequence[Tensor], index: int) -> Hashable:
    """Return all that can select a kernel for the node `index`."""
    node = tensors[index]
    operands = [node, *(tensors[source] for source in node.sources if source != NO_TENSOR)]
    layouts = [(each.type, each.shape, each.strides, each.view_offset % VECTOR_BYTES) for each in operands]
    return (node.op, node.parameters, node.view_source == NO_TENSOR, *layouts)


def _select_outputs(graph: GgmlGraph) -> tuple[int, ...]:
    """Return the program's outputs, and the nodes that no other reads. Later nodes read a cache's update."""
    nodes = graph.computing_indices
    consumed = set(graph.list_producers(source for index in nodes for source in graph.list_inputs(index)))
    unread = [index for index in nodes if index not in consumed and graph.tensors[index].op != "SET_ROWS"]
    flagged = graph.list_producers(index for index, tensor in enumerate(graph.tensors) if tensor.is_output)
    return tuple(sorted({*unread, *flagged, nodes[-1]}))
