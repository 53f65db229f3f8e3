"""Runs a ggml program node by node, and keeps the values of its tensors in memory."""

import subprocess
from collections.abc import Sequence
from contextlib import closing
from tempfile import TemporaryFile

import numpy as np
import psutil

from ttsconform.fixtures.errors import InputError
from ttsconform.fixtures.native.ggml.tensor import NO_TENSOR
from ttsconform.golden.foreign.ggml.tracing import LiveGraph, trace_program
from ttsconform.suites.checks.traced.tensors import IDS_OP, LEAF_OP, TracedTensor

MAX_TABLE_BYTES = 2**26  # of a larger embedding table, only the rows that are looked up are read
MAX_INPUT_BYTES = 2**22  # a larger leaf is a weight, even if its buffer is not marked as one
STATE_OPS = frozenset({"SET_ROWS", "CPY"})  # these write caches
# Steps inside an op of the reference: no tensor of the reference is their output.
UNREAD_OPS = frozenset({"SET_ROWS", "IM2COL", "PAD", "SIN", "SQR", "SOFT_MAX", "ARGSORT"})
LOG_TAIL_BYTES = 1500


def collect_trace(argv: Sequence[str]) -> list[TracedTensor]:
    """Run `argv` with this process's standard input, and return its tensors in the order of computation."""
    collector = _TraceCollector(max_bytes=psutil.virtual_memory().total // 2)
    with TemporaryFile() as log:
        try:
            with closing(trace_program(argv, stdout=subprocess.DEVNULL, stderr=log)) as graphs:
                for graph in graphs:
                    collector.add_graph(graph)
        except InputError as error:
            log.seek(max(0, log.tell() - LOG_TAIL_BYTES))
            log_lines = log.read().decode(errors="replace").splitlines()
            raise InputError("".join([str(error), *(f"\n  | {line!a}" for line in log_lines)])) from error
    return collector.trace


class _TraceCollector:
    """Appends the leaves and the node outputs of each graph to `trace`, up to `max_bytes` in all."""

    def __init__(self, max_bytes: int) -> None:
        self.trace: list[TracedTensor] = []
        self._max_bytes = max_bytes
        self._byte_count = 0
        self._weights: dict[tuple[int, int, str], TracedTensor] = {}
        self._state_keys: set[tuple[int, int, str]] = set()

    def add_graph(self, graph: LiveGraph) -> None:
        """Compute `graph`, and read each tensor before a later node reuses its memory."""
        node_indices = [index for index in graph.node_indices if graph.tensors[index].is_computing]
        self._state_keys.update(
            _get_leaf_key(graph, root)
            for index in node_indices
            if graph.tensors[index].op in STATE_OPS
            and graph.tensors[root := _get_root(graph, index)].op == "NONE"
        )
        contents: dict[int, TracedTensor | None] = {}  # what each tensor that owns memory holds now
        for index in node_indices:
            node = graph.tensors[index]
            roots = [_get_root(graph, source) for source in node.sources if source != NO_TENSOR]
            for root in roots:
                if root not in contents and graph.tensors[root].op == "NONE":
                    contents[root] = self._add_leaf(graph, root, is_table=node.op == "GET_ROWS")
            if node.op == "GET_ROWS":
                graph.compute_nodes(index)
                self._add_tensor(graph, node.sources[1], IDS_OP)
            is_cache_copy = node.op == "CONT" and _get_leaf_key(graph, roots[0]) in self._state_keys
            has_values = node.op not in UNREAD_OPS and not is_cache_copy
            if has_values:
                graph.compute_nodes(index + 1)
            sources = tuple(contents.get(root) for root in roots)
            contents[_get_root(graph, index)] = self._add_tensor(graph, index, node.op, sources, has_values)

    def _add_leaf(self, graph: LiveGraph, index: int, *, is_table: bool) -> TracedTensor | None:
        """Add an input in each graph, a weight once, and a cache never."""
        leaf = graph.tensors[index]
        key = _get_leaf_key(graph, index)
        if key in self._state_keys:
            return None
        if key in self._weights:
            return self._weights[key]
        tensor = self._add_tensor(
            graph, index, LEAF_OP, has_values=not is_table or leaf.nbytes <= MAX_TABLE_BYTES
        )
        if leaf.is_weight or leaf.nbytes > MAX_INPUT_BYTES:
            self._weights[key] = tensor
        return tensor

    def _add_tensor(
        self,
        graph: LiveGraph,
        index: int,
        op: str,
        sources: tuple[TracedTensor | None, ...] = (),
        has_values: bool = True,
    ) -> TracedTensor:
        data = graph.read_bytes(index) if has_values else np.empty(0, np.uint8)
        self._byte_count += data.size
        if self._byte_count > self._max_bytes:
            raise InputError(
                f"the trace is over {self._max_bytes / 2**30:.1f} GiB, which is half of the memory: "
                "make the engine generate fewer frames"
            )
        tensor = TracedTensor(
            index=len(self.trace), op=op, layout=graph.tensors[index], data=data, sources=sources
        )
        self.trace.append(tensor)
        return tensor


def _get_root(graph: LiveGraph, index: int) -> int:
    """Return the index of the tensor that owns the memory of the tensor `index`."""
    view_source = graph.tensors[index].view_source
    return index if view_source == NO_TENSOR else view_source


def _get_leaf_key(graph: LiveGraph, index: int) -> tuple[int, int, str]:
    """Return what identifies a leaf across graphs. ggml names an unnamed one by its index in the graph."""
    leaf = graph.tensors[index]
    name = "" if leaf.name.startswith("leaf_") else leaf.name
    return graph.data_addresses[index], leaf.packed_bytes, name
