"""Generate the engine-specific part of `repro.py`, which defines `run()` and `read(name)`.

This module runs in a worker, because it loads the engine.
"""

import pkgutil
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from ttsconform.fixtures.ops.graph import Graph
from ttsconform.fixtures.ops.sources import Source, materialize_tensor
from ttsconform.runners.protocol import WritesScript

# For a runner that has no `script` method: the script calls the runner itself.
RUNNER_SCRIPT_TEMPLATE = """\
import pkgutil

import msgspec
from ttsconform.fixtures.ops.encoding import PLAIN_TYPES
from ttsconform.fixtures.ops.graph import Graph

graph = msgspec.json.decode((HERE / "graph.json").read_bytes(), type=Graph)
stored = np.load(HERE / "tensors.npz")
tensors = {{name: stored[name].view(PLAIN_TYPES.get(graph.specs[name].dtype, "u1")) for name in stored}}
runner = pkgutil.resolve_name({factory!r})(**{options})
program = runner.load(graph, {{name: tensors[name] for name in graph.weights}})
for name in graph.inputs:
    program.write(name, tensors[name])
read = program.read


def run():
    program.run(lambda index: None)
"""


class ExportRequest(msgspec.Struct, kw_only=True):
    """The backend's factory and options, the graph to export, and the directory for its data files."""

    factory: str
    options: dict[str, Any]
    graph: Graph
    sources: dict[str, Source]
    output_directory: str


class EngineExport(msgspec.Struct):
    """The engine-specific source code."""

    code: str
    is_standalone: bool  # the code does not import ttsconform


def export_graph(**request_fields: Any) -> EngineExport:
    """Write a graph's data files and return the code that runs it. The arguments are an ExportRequest's."""
    request = msgspec.convert(request_fields, ExportRequest)
    graph = request.graph
    output_directory = Path(request.output_directory)
    runner = pkgutil.resolve_name(request.factory)(**request.options)
    tensors: dict[str, Any] = {
        name: materialize_tensor(request.sources[name], spec) for name, spec in graph.leaves.items()
    }
    if isinstance(runner, WritesScript):
        return EngineExport(runner.script(graph, tensors, output_directory), is_standalone=True)
    np.savez(output_directory / "tensors.npz", **tensors)
    (output_directory / "graph.json").write_bytes(msgspec.json.encode(graph))
    code = RUNNER_SCRIPT_TEMPLATE.format(factory=request.factory, options=request.options)
    return EngineExport(code, is_standalone=False)
