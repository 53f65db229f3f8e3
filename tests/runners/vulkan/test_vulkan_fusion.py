"""Graphs of several nodes on the Vulkan runner: fusion, scheduling and memory reuse."""

import random
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from helpers.vulkan_checks import TRAIT_OVERRIDES, assert_graph_matches_oracle, run_graph
from helpers.vulkan_graphs import GraphBuilder, build_decoder_layer, build_vocoder_block
from helpers.vulkan_layers import assert_no_validation_messages, has_validation_layers

from ttsconform.fixtures.ops.graph import Spec
from ttsconform.fixtures.ops.seeding import create_seeded_sources
from ttsconform.fixtures.ops.sources import LazyWeights
from ttsconform.runners.vulkan.lowering import lower_graph
from ttsconform.runners.vulkan.traits import VulkanTraits


@pytest.mark.parametrize(
    "graph",
    [build_decoder_layer(1), build_decoder_layer(40), build_vocoder_block()],
    ids=["decode", "prefill", "vocoder"],
)
def test_whole_graphs_match_oracle(emulating_runner, graph):
    assert_graph_matches_oracle(emulating_runner, graph)


@pytest.mark.parametrize("cached_row_count", [0, 40, 1700])
def test_decode_attention_and_cache_writes_are_fused_on_gpu(runner, cached_row_count):
    runner.traits = replace(runner.traits, **TRAIT_OVERRIDES["large-gpu"])
    graph = build_decoder_layer(1, cached_row_count)
    launches = lower_graph(graph, {}, runner.traits).launches
    shader_names = {launch.kernel.shader_name.split(".")[0] for launch in launches}
    assert shader_names <= {"matvec", "decode_attention", "merge"} or runner.traits.subgroup_size == 1
    assert_graph_matches_oracle(runner, graph)


@pytest.mark.parametrize("position", [0, 1, 850, 851, 1000])
def test_decode_attention_ignores_cache_rows_at_and_after_position(runner, position):
    graph = build_decoder_layer(1, cached_row_count=1700)
    cache = np.random.default_rng(0).standard_normal((1701, 32), np.float32)
    cache[position:] = np.nan
    inputs = {"positions": np.array([position], np.int32), "keys": cache, "values": cache}
    # With 8 processors, the keys are divided into two splits.
    runner.traits = replace(runner.traits, kind="discrete", processor_count=8, uses_wide_loads=False)
    fused_outputs = run_graph(runner, graph, **inputs)
    runner.traits = replace(runner.traits, subgroup_size=1)  # disables the fusion
    unfused_outputs = run_graph(runner, graph, **inputs)
    assert np.isfinite(fused_outputs[graph.outputs[0]]).all()
    for name in graph.outputs:
        np.testing.assert_allclose(fused_outputs[name], unfused_outputs[name], atol=1e-5)


def test_chain_of_additions_is_fused_up_to_binding_limit(runner):
    builder = GraphBuilder(x=Spec((3, 50)))
    total = "x"
    for _ in range(15):
        total = builder.add_node("add", total, (3, 50))
    graph = builder.build_graph(total)
    assert len(lower_graph(graph, {}, runner.traits).launches) == 3
    assert_graph_matches_oracle(runner, graph)


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs_match_oracle_with_fusion_and_memory_reuse(runner, seed):
    runner.traits = replace(runner.traits, kind="discrete")
    rng = random.Random(seed)
    builder = GraphBuilder(x=Spec((2, 8)))
    names = ["x"]
    for _ in range(25):
        recent_name = rng.choice(names[-2:])
        any_name = rng.choice(names)
        op, operands, attrs = rng.choice(
            [
                ("linear", (recent_name, (8, 8)), {}),
                ("linear", (any_name, (8, 8)), {}),
                ("rms_norm", (recent_name, (8,)), {"eps": 1e-6}),
                ("swiglu", (recent_name, any_name), {}),
                ("add", (any_name, recent_name), {}),
                ("add", (recent_name, (8,)), {}),
                ("mul", (recent_name, rng.choice([any_name, (8,)])), {}),
                ("tanh", (recent_name,), {}),
            ]
        )
        names.append(builder.add_node(op, *operands, **attrs))
    assert_graph_matches_oracle(runner, builder.build_graph(names[-1], *rng.sample(names[1:-1], 3)))


def test_validation_layers_report_missing_barrier(runner, capfd, monkeypatch):
    if not has_validation_layers():
        pytest.skip("the Vulkan validation layers are not installed")
    monkeypatch.setattr(
        "ttsconform.runners.vulkan.program.record_shader_barrier", lambda command_buffer: None
    )
    run_graph(runner, build_decoder_layer(1))
    with pytest.raises(AssertionError, match="SYNC-HAZARD"):
        assert_no_validation_messages(capfd)


def test_expensive_graph_is_split_into_submissions(runner, monkeypatch):
    monkeypatch.setattr(VulkanTraits, "max_submission_flops", 1e6)
    graph = build_vocoder_block()
    with closing(runner.load(graph, LazyWeights(graph, create_seeded_sources(graph)))) as program:
        assert len(program.submissions) > 10
    assert_graph_matches_oracle(runner, graph)
