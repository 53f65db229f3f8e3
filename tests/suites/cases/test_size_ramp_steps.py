"""The steps by which a heavy op is ramped up."""

from itertools import pairwise

import pytest
from helpers.op_samples import build_node_graph
from hypothesis import given, settings
from hypothesis import strategies as st

from ttsconform.fixtures.ops.graph import Graph, Node, Spec
from ttsconform.suites.cases.ramp_steps import SAFE_FLOPS, list_ramp_steps
from ttsconform.suites.cases.workload import estimate_work


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(1, 2000), st.integers(1, 2000), st.integers(1, 300_000), st.sampled_from([1, 2, 8]))
def test_a_ramp_starts_safe_and_takes_small_steps(input_channels, output_channels, length, stride):
    attrs = {"stride": stride, "groups": 1, "trim_left": 0, "trim_right": stride}
    shapes = [(input_channels, length), (input_channels, output_channels, 2 * stride)]
    graph = build_node_graph("conv_transpose1d", shapes, **attrs)
    steps = list_ramp_steps(graph)
    work = [estimate_work(step) for step in steps]
    assert steps[-1] == graph
    assert work[0] <= SAFE_FLOPS
    assert all(small < large <= 4.5 * small for small, large in pairwise(work))


def test_a_malformed_graph_names_its_node():
    graph = Graph({"a": Spec((2, 3)), "b": Spec((2, 4))}, {}, (Node("add", ("a", "b"), "sum"),), ("sum",))
    with pytest.raises(ValueError, match="node sum"):
        estimate_work(graph)
