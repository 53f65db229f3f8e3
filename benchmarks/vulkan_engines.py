"""The functions that the worker processes of vulkan_table.py run. Each holds one engine and one graph.

An `engine` argument is "ours", "torch", or the library directory of a ggml build.
"""

from collections.abc import Callable
from contextlib import closing
from functools import cache
from statistics import median
from time import perf_counter
from typing import NamedTuple

import numpy as np
from vulkan_cases import load_seeded_program, run_program

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.graph import Graph
from ttsconform.fixtures.ops.oracle import evaluate_node
from ttsconform.fixtures.ops.seeding import create_seeded_sources
from ttsconform.fixtures.ops.sources import load_values
from ttsconform.runners import ggml, vulkan
from ttsconform.runners.protocol import Program, Runner, list_declared_contracts
from ttsconform.suites.checks.tolerance import compare_values

_programs_by_engine: dict[str, Program] = {}


class LoadResult(NamedTuple):
    """What a worker reports after loading a graph and running it once."""

    contract: str  # of the node with the most FLOPs
    output_prefix: Array  # the first elements of the first output


@cache
def _get_runner(engine: str) -> Runner:
    if engine == "ours":
        return vulkan.create()
    if engine == "torch":
        from ttsconform.runners import torch

        return torch.create("cuda")
    return ggml.create(engine, "vulkan")


def describe_engine(engine: str) -> str:
    """Return the version, device and driver of `engine`, in one line."""
    description = _get_runner(engine).describe()
    return f"{description.engine} {description.version} on {description.device} ({description.driver})"


def load_graph(engine: str, graph: Graph) -> LoadResult:
    """Replace the loaded graph of `engine` with `graph`, and run it once."""
    if engine in _programs_by_engine:
        _programs_by_engine.pop(engine).close()
    runner = _get_runner(engine)
    program = load_seeded_program(runner, graph)
    _programs_by_engine[engine] = program
    run_program(program)
    largest_node = max(graph.nodes, key=lambda node: graph.compute_work(node).flops)
    contract = list_declared_contracts(runner, graph, largest_node)[-1]
    output = program.read(graph.outputs[0])
    return LoadResult(f"{contract.operand}/{contract.accumulator}", output.ravel()[: 2**20])


def _measure_median_seconds(run: Callable[[], None]) -> float:
    """Time `run` for 0.1 s, and at least three times unless that takes over 10 s; return the median."""
    durations: list[float] = []
    while sum(durations) < (10 if len(durations) < 3 else 0.1):
        start_time = perf_counter()
        run()
        durations.append(perf_counter() - start_time)
    return median(durations)


def measure_run_seconds(engine: str) -> float:
    """Return the median run time of the loaded graph."""
    return _measure_median_seconds(lambda: run_program(_programs_by_engine[engine]))


def measure_replay_seconds(engine: str) -> float:
    """Return the median run time of the loaded PyTorch program, captured as a CUDA graph."""
    from unittest.mock import patch

    import torch

    cuda_graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(cuda_graph), patch("torch.accelerator.synchronize"):  # not allowed in a capture
        run_program(_programs_by_engine[engine])

    def replay_graph() -> None:
        cuda_graph.replay()
        torch.cuda.synchronize()

    return _measure_median_seconds(replay_graph)


def compute_error_ratio(graph: Graph) -> float:
    """Return the Vulkan runner's error on a single-node graph, at 16 indices, divided by the tolerance."""
    (node,) = graph.nodes
    sources = create_seeded_sources(graph)
    runner = _get_runner("ours")
    axis = node.schema.length_axis
    indices = np.unique(np.linspace(0, graph.specs[node.output].shape[axis] - 1, 16).astype(int))
    inputs = [load_values(sources[name], graph.specs[name]) for name in node.inputs]
    with closing(load_seeded_program(runner, graph)) as program:
        run_program(program)
        actual = program.read(node.output).take(indices, axis)
    expected = evaluate_node(node, inputs, list_declared_contracts(runner, graph, node)[-1], indices)
    accuracy = compare_values(actual, expected).accuracy
    return max(accuracy.worst, accuracy.rms)
