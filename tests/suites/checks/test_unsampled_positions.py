"""Damage to any one element of a large output is found, although the oracle computes only a sample."""

import numpy as np
import pytest
from helpers.op_samples import build_node_graph

from ttsconform.fixtures.ops.oracle import compute_exact_value
from ttsconform.fixtures.ops.precision import Contract
from ttsconform.suites.cases.workload import Workload
from ttsconform.suites.checks.expected_values import load_op_inputs
from ttsconform.suites.checks.value_check import check_op_output

CONV_ATTRS = {"stride": 2, "dilation": 3, "pad_left": 6, "pad_right": 1}
GRAPHS = {
    "linear": build_node_graph("linear", [(3001, 32), (40, 32), (40,)]),
    "batched linear": build_node_graph("linear", [(2, 1500, 32), (40, 32)]),
    "conv1d": build_node_graph("conv1d", [(6, 20_001), (9, 6, 3), (9,)], groups=1, **CONV_ATTRS),
    "depthwise": build_node_graph("conv1d", [(8, 40_001), (8, 1, 3)], groups=8, **CONV_ATTRS),
    "conv_transpose1d": build_node_graph(
        "conv_transpose1d", [(2, 6, 3001), (6, 5, 6), (5,)], stride=3, groups=1, trim_left=1, trim_right=2
    ),
    "snake": build_node_graph("snake", [(8, 40_001), (8,), (8,)]),
    "rms_norm": build_node_graph("rms_norm", [(5001, 64), (64,)], eps=1e-6),
    "transpose": build_node_graph("transpose", [(700, 301)]),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_one_damaged_element_is_found_anywhere(name):
    workload = Workload(GRAPHS[name])
    correct = compute_exact_value(workload.graph.nodes[0], load_op_inputs(workload)).astype(np.float32)
    value_check = check_op_output(workload, Contract(), correct, sampled=True)
    assert not value_check.problem
    assert value_check.accuracy.checked_count < correct.size / 4
    for index in np.random.default_rng(0).integers(correct.size, size=3):
        damaged = correct.copy()
        damaged.flat[index] += 1e-3
        assert "1 of" in check_op_output(workload, Contract(), damaged, sampled=True).problem
