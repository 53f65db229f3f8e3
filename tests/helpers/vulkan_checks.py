"""Run graphs on the Vulkan runner, and compare the outputs with the oracle's."""

from contextlib import closing

import numpy as np

from ttsconform.fixtures.ops.oracle import evaluate_node
from ttsconform.fixtures.ops.oracle.propagation import compute_exact_outputs, compute_perturbed_outputs
from ttsconform.fixtures.ops.seeding import create_seeded_sources
from ttsconform.fixtures.ops.sources import LazyWeights, load_values, materialize_tensor

# With its traits overridden, any device runs the kernels and the partitioning that another would get.
TRAIT_OVERRIDES = {
    "native": {},
    "large-gpu": {"kind": "discrete", "processor_count": 100, "uses_wide_loads": False},
    "minimal-gpu": {
        "kind": "integrated",
        "processor_count": 2,
        "subgroup_size": 1,
        "matrix_shapes": {},
        "max_thread_count": 128,
        "shared_memory_bytes": 16384,
        "binding_alignment_bytes": 256,
        "max_group_count": 7,
        "max_binding_bytes": 2**16,
        "max_allocation_bytes": 2**21,
    },
}


def run_graph(runner, graph, run_count=1, **explicit_inputs):
    """Run `graph` and return its outputs. Inputs that are not in `explicit_inputs` are seeded."""
    sources = create_seeded_sources(graph)
    with closing(runner.load(graph, LazyWeights(graph, sources))) as program:
        for name, spec in graph.inputs.items():
            if name in explicit_inputs:
                program.write(name, explicit_inputs[name])
            else:
                program.write(name, materialize_tensor(sources[name], spec))
        for _ in range(run_count):
            assert program.run(lambda node_index: None) > 0
        return {name: program.read(name) for name in graph.outputs}


def assert_op_matches_oracle(runner, graph, indices=None, **explicit_inputs):
    """Check a single-node graph; only at `indices` along the op's length axis, if those are given."""
    (node,) = graph.nodes
    sources = create_seeded_sources(graph)
    inputs = [
        explicit_inputs[name] if name in explicit_inputs else load_values(sources[name], graph.specs[name])
        for name in node.inputs
    ]
    expected = evaluate_node(node, inputs, runner.contract(graph, node), indices)
    actual = run_graph(runner, graph, **explicit_inputs)["y"]
    if indices is not None:
        actual = actual.take(indices, node.schema.length_axis)
    error_sigmas = np.abs(actual - expected.value) / expected.sigma
    assert error_sigmas.max() <= 6, (node, graph.leaves)
    assert np.sqrt(np.mean(error_sigmas**2)) <= 1.5, (node, graph.leaves)


def assert_graph_matches_oracle(runner, graph):
    """Check every output of the second run of `graph`."""
    sources = create_seeded_sources(graph)
    contracts = [runner.contract(graph, node) for node in graph.nodes]
    exact = compute_exact_outputs(graph, sources)
    perturbed = compute_perturbed_outputs(graph, sources, contracts)
    for name, actual in run_graph(runner, graph, run_count=2).items():
        bound = np.linalg.norm(perturbed[name].value - exact[name]) + np.linalg.norm(perturbed[name].sigma)
        assert np.linalg.norm(actual - exact[name]) <= 2 * bound, name
