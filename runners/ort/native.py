"""A user's own ONNX graph as an ONNX Runtime session. Nodes may fall back to the CPU, and are reported."""

from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnx
import onnx.printer
import onnxruntime

from ttsconform.fixtures.native.onnx.payload import (
    CPU_NODES_OUTPUT,
    OPTIMIZED_NODES_OUTPUT,
    OPTIMIZERS_OUTPUT,
    OnnxPayload,
    Optimization,
    decode_payload,
    encode_report,
)
from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.graph import Graph
from ttsconform.runners.ort.optimizers import OPTIMIZER_NAMES
from ttsconform.runners.ort.program import WEIGHTS_DIRECTORY_KEY, create_model_session, translate_errors
from ttsconform.runners.ort.providers import CPU_PROVIDER, Provider
from ttsconform.runners.protocol import NodeCallback

OPTIMIZATION_LEVELS: dict[Optimization, Any] = {
    "none": onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL,
    "basic": onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC,
    "extended": onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
    "default": onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL,
}
LOG_SEVERITY_FATAL = 4  # an error is raised too, so logging it would repeat it


class NativeOrtProgram:
    """A session for the ONNX model in the payload of `graph`, on `provider`."""

    def __init__(self, provider: Provider, graph: Graph) -> None:
        self._payload = decode_payload(graph.native_payload)
        self._feed = self._payload.load_feed(0)
        self._outputs: dict[str, Array] = {}
        reports: dict[str, object] = {OPTIMIZERS_OUTPUT: OPTIMIZER_NAMES}
        options = _create_options(self._payload)
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        with translate_errors():
            self._session = _create_session(provider, self._payload, options)
            if CPU_NODES_OUTPUT in graph.outputs:
                reports[CPU_NODES_OUTPUT] = [] if provider.is_cpu else _list_cpu_nodes(self._session)
            if OPTIMIZED_NODES_OUTPUT in graph.outputs:
                reports[OPTIMIZED_NODES_OUTPUT] = _describe_optimized_nodes(provider, self._payload)
        self._reports = {name: encode_report(reports[name]) for name in graph.outputs if name in reports}
        self._output_names = [name for name in graph.outputs if name not in reports]

    def write(self, name: str, values: Array) -> None:
        """Select the feed whose index is in `values`."""
        self._feed = self._payload.load_feed(values.item())

    def run(self, entering: NodeCallback) -> None:
        """Compute the graph, with the transfers of its inputs and outputs."""
        if self._output_names:
            with translate_errors():
                outputs = self._session.run(self._output_names, self._feed)
            self._outputs = dict(zip(self._output_names, outputs, strict=True))

    def read(self, name: str) -> Array:
        """Return the output `name` in its own type."""
        return self._reports[name] if name in self._reports else self._outputs[name]

    def close(self) -> None:
        """Release the session."""
        del self._session, self._outputs, self._feed


def run_unoptimized(model: bytes, data_directory: str, feed: Mapping[str, Array]) -> dict[str, Array]:
    """Run the serialized `model` once on the CPU, and return all of its outputs."""
    provider = Provider(CPU_PROVIDER)
    payload = OnnxPayload(model, data_directory, feeds=(), optimization="none")
    session = _create_session(provider, payload, _create_options(payload))
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, feed), strict=True))


def _create_options(payload: OnnxPayload) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = LOG_SEVERITY_FATAL
    options.graph_optimization_level = OPTIMIZATION_LEVELS[payload.optimization]
    options.add_session_config_entry(WEIGHTS_DIRECTORY_KEY, payload.data_directory)
    if payload.optimization == "none":  # a segment runs once: an arena and spinning threads only cost
        options.enable_cpu_mem_arena = False
        options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def _create_session(provider: Provider, payload: OnnxPayload, options: Any) -> Any:
    return create_model_session(provider, payload.model, options, payload.disabled_optimizers)


def _list_cpu_nodes(session: Any) -> list[str] | None:
    """Return the names of the nodes on the CPU provider, or None if this release does not report them."""
    if not hasattr(session, "get_provider_graph_assignment_info"):
        return None
    subgraphs = session.get_provider_graph_assignment_info()
    return [
        node.name
        for subgraph in subgraphs
        if subgraph.ep_name == CPU_PROVIDER
        for node in subgraph.get_nodes()
    ]


def _describe_optimized_nodes(provider: Provider, payload: OnnxPayload) -> dict[str, str]:
    options = _create_options(payload)
    with TemporaryDirectory() as directory:
        path = Path(directory, "optimized.onnx")
        options.optimized_model_filepath = str(path)
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
        _create_session(provider, payload, options)
        nodes = onnx.load(path, load_external_data=False).graph.node
    return {node.name: onnx.printer.to_text(node) for node in nodes}
