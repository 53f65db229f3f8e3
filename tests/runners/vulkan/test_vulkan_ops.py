"""Single ops on the Vulkan runner, against the oracle."""

from dataclasses import replace

import numpy as np
import pytest
from helpers.op_samples import BATCHED_OPS, build_node_graph, build_sample_graph
from helpers.vulkan_checks import TRAIT_OVERRIDES, assert_op_matches_oracle
from helpers.vulkan_graphs import build_attention_graph, build_conv_graph, build_conv_transpose_graph

from ttsconform.fixtures.ops.schemas import OPS
from ttsconform.runners.vulkan.lowering import tiling

GRAPHS_EXCEEDING_LIMITS = {
    "groups": build_node_graph("embedding", [(9, 4100), (2100,)]),
    "binding-elementwise": build_node_graph("scale", [(3, 2**25 // 3 + 5)], factor=0.5),
    "binding-signal": build_conv_graph((36, 1_000_001), (1, 36, 2)),
    "binding-table": build_node_graph("embedding", [(70_000, 512), (300,)]),
    "loop-matvec": build_node_graph("linear", [(1, 2_200_000), (2, 2_200_000)]),
    "loop-product": build_conv_graph((40_000, 3), (2, 40_000, 7)),
    "loop-norm": build_node_graph("layer_norm", [(1, 800_000), (800_000,), (800_000,)], eps=1e-6),
    "loop-attention": build_attention_graph(1, 150_000),
}
IRREGULAR_GRAPHS = {
    "head-6": build_attention_graph(3, 700, head_dim=6),
    "head-80": build_attention_graph(40, 40, head_dim=80, head_count=3),
    "stride-exceeds-taps": build_conv_transpose_graph((9, 20), (9, 17, 2), stride=5),
    "short-with-many-channels": build_conv_graph((96, 9), (64, 96, 7)),
    "rope-6": build_node_graph("rope", [(5, 12), (5,)], head_dim=6, theta=10000),
}


@pytest.mark.parametrize("op", OPS)
def test_every_op_matches_oracle(emulating_runner, op):
    for seed in range(5):
        graph = build_sample_graph(op, seed, batch=op in BATCHED_OPS and seed == 4)
        assert_op_matches_oracle(emulating_runner, graph)


@pytest.mark.parametrize("weight_type", ["f16", "bf16"])
def test_16_bit_weights_match_oracle(emulating_runner, weight_type):
    for graph in (
        build_node_graph("embedding", [(50, 33), (7,)]),
        build_node_graph("linear", [(1, 100), (70, 100)]),
        build_node_graph("linear", [(70, 100), (130, 100), (130,)]),
        build_conv_graph((40, 150), (70, 40, 3), dilation=3),
        build_conv_transpose_graph((40, 50), (40, 24, 7), stride=3),
    ):
        assert_op_matches_oracle(emulating_runner, graph.with_weight_type(weight_type))


@pytest.mark.parametrize("tile_index", range(len(tiling.F32_TILES)))
def test_every_tile_shape_matches_oracle(runner, monkeypatch, tile_index):
    """The weights are f16, so a device that has cooperative matrices tests COOPERATIVE_TILES."""
    runner.traits = replace(runner.traits, **TRAIT_OVERRIDES["large-gpu"])
    for table_name in ("F32_TILES", "COOPERATIVE_TILES"):
        tiles = getattr(tiling, table_name)
        monkeypatch.setattr(tiling, table_name, [tiles[tile_index % len(tiles)]])
    linear = build_node_graph("linear", [(150, 200), (140, 200)])
    convolution = build_conv_graph((72, 150), (140, 72, 3))
    for graph in (linear, convolution):
        assert_op_matches_oracle(runner, graph.with_weight_type("f16"))


@pytest.mark.parametrize("name", GRAPHS_EXCEEDING_LIMITS)
def test_work_exceeding_guaranteed_limits_is_split(runner, name):
    graph = GRAPHS_EXCEEDING_LIMITS[name]
    length = graph.specs["y"].shape[graph.nodes[0].schema.length_axis]
    indices = np.unique(np.linspace(0, length - 1, 300).astype(int))
    assert_op_matches_oracle(runner, graph, indices)


@pytest.mark.parametrize("name", IRREGULAR_GRAPHS)
def test_irregular_shapes_match_oracle(emulating_runner, name):
    assert_op_matches_oracle(emulating_runner, IRREGULAR_GRAPHS[name])


@pytest.mark.parametrize(("positions", "window"), [([40], 0), ([300, 20, 590], 6), (range(100, 140), 72)])
def test_attention_ignores_nan_in_masked_cache_rows(emulating_runner, positions, window):
    key_count = 600
    positions = np.array(positions, np.int32)
    distances = positions[:, None] - np.arange(key_count)
    is_visible = (distances >= 0) & (distances < (window if window else key_count))
    is_masked = ~is_visible.any(axis=0)
    k, v = np.random.default_rng(0).standard_normal((2, key_count, 16), np.float32)
    k[is_masked] = np.nan
    v[is_masked] = np.nan
    graph = build_attention_graph(len(positions), key_count, window=window)
    assert_op_matches_oracle(emulating_runner, graph, k=k, v=v, positions=positions)


@pytest.mark.parametrize("op", ["silu", "gelu", "tanh", "snake"])
def test_activations_are_accurate_over_wide_range(runner, op):
    magnitudes = np.concatenate([np.geomspace(1e-6, 2e5, 3000), np.linspace(0, 8, 3000)])
    x = np.stack([magnitudes, -magnitudes]).astype(np.float32)
    shapes = [x.shape, (2,), (2,)] if op == "snake" else [x.shape]
    assert_op_matches_oracle(runner, build_node_graph(op, shapes), x=x)


def test_rope_is_accurate_at_large_positions(runner):
    graph = build_node_graph("rope", [(4, 128), (4,)], head_dim=128, theta=1e6)
    assert_op_matches_oracle(runner, graph, positions=np.array([0, 355, 32_767, 1_000_000], np.int32))
