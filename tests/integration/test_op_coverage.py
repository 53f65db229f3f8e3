"""Every op that has a schema also has an oracle, a test graph and a lowering in each built-in engine."""

from pkgutil import resolve_name

import pytest
from helpers.op_samples import build_sample_graph

from ttsconform.fixtures.ops.schemas import OPS

# For each table: its import path, and the optional library that importing it needs.
TABLES = {
    "oracle": ("ttsconform.fixtures.ops.oracle:ORACLES", None),
    "torch": ("ttsconform.runners.torch.lowering:LOWERINGS", "torch"),
    "ort": ("ttsconform.runners.ort.lowering:LOWERINGS", "onnx"),
    "ggml": ("ttsconform.runners.ggml.lowering:LOWERINGS", None),
    "vulkan": ("ttsconform.runners.vulkan.lowering:LOWERINGS", "vulkan"),
}


@pytest.mark.parametrize("table_name", TABLES)
def test_table_has_exactly_the_declared_ops(table_name):
    path, library = TABLES[table_name]
    if library:
        pytest.importorskip(library)
    implemented_ops = set(resolve_name(path))
    missing_ops = sorted(set(OPS) - implemented_ops)
    undeclared_ops = sorted(implemented_ops - set(OPS))
    assert not missing_ops, f"{path} has no entry for {missing_ops}"
    assert not undeclared_ops, f"{path} has entries without a schema: {undeclared_ops}"


@pytest.mark.parametrize("op", OPS)
def test_op_has_a_valid_sample_graph(op):
    try:
        _ = build_sample_graph(op, seed=0).specs
    except ValueError as error:
        pytest.fail(f"{op} needs example_attrs in its schema, or a case in helpers/op_samples.py: {error}")
