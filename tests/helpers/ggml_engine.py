"""A small Qwen3-TTS engine on ggml, for `compare -- COMMAND`: python ggml_engine.py PLAN.

PLAN holds the graphs of one generation, with their weights and inputs. The engine runs each on ggml's CPU
backend, and passes the hidden states and caches that it computed itself from one graph to the next.
"""

import ctypes
import os
import sys
from pathlib import Path

import msgspec
import numpy as np
from safetensors.numpy import load_file

from ttsconform.fixtures.ops.encoding import encode_tensor
from ttsconform.fixtures.ops.graph import Graph
from ttsconform.runners.ggml import create


class PlannedGraph(msgspec.Struct):
    """A graph, and the values of its i32 inputs."""

    stage: str
    graph: Graph
    indices: dict[str, list[int]]


def load_programs(runner, planned_graphs, weights):
    """Load one program for each stage, so that each of a stage's weights has one address."""
    graphs = {planned.stage: planned.graph for planned in planned_graphs}
    return {
        stage: runner.load(
            graph, {name: encode_tensor(weights[name], spec.dtype) for name, spec in graph.weights.items()}
        )
        for stage, graph in graphs.items()
    }


def main(plan_directory):
    """Run the plan in `plan_directory`."""
    planned_graphs = msgspec.json.decode((plan_directory / "plan.json").read_bytes(), type=list[PlannedGraph])
    runner = create(os.environ["TTSCONFORM_GGML_LIB"], "cpu")
    # Resolve the function in the global scope, as a linked program does.
    compute = ctypes.CDLL(None).ggml_backend_graph_compute
    compute.argtypes = [ctypes.c_void_p, ctypes.c_void_p]
    runner._api.backend_graph_compute = compute
    programs = load_programs(runner, planned_graphs, load_file(plan_directory / "weights.safetensors"))
    state = {}
    for planned in planned_graphs:
        program = programs[planned.stage]
        graph = planned.graph
        for name, spec in graph.inputs.items():
            values = np.zeros(spec.shape, np.float32)
            if name in planned.indices:
                values = np.array(planned.indices[name], np.int32)
            elif name in state:
                values[: len(state[name])] = state[name]
            program.write(name, values)
        program.run(lambda _: None)
        if planned.stage in ("prefill", "talker_step"):
            _, state["talker_hidden"], *caches = map(program.read, graph.outputs)
            state |= {
                f"talker.model.layers.{index // 2}.{'kv'[index % 2]}_cache": cache
                for index, cache in enumerate(caches)
            }


if __name__ == "__main__":
    main(Path(sys.argv[1]))
