"""The `LOWERINGS` table of each engine: missing entries, and ops with several outputs."""

import pkgutil
from dataclasses import replace

import numpy as np
import pytest
from helpers.ggml_fork import GGML_LIBRARY_DIRECTORY, requires_ggml_build
from helpers.op_samples import build_node_graph

from ttsconform.fixtures.ops.graph import Graph, Node, Spec
from ttsconform.fixtures.ops.schemas import OPS
from ttsconform.runners.protocol import Unavailable, Unsupported

RUNNER_OPTIONS = {
    "torch": {"kind": "cpu"},
    "ort": {"kind": "cpu"},
    "ggml": {"library": GGML_LIBRARY_DIRECTORY, "kind": "cpu"},
    "vulkan": {},
}
GGML_ENGINE = pytest.param("ggml", marks=requires_ggml_build)


def create_runner(engine):
    try:
        return pkgutil.resolve_name(f"ttsconform.runners.{engine}:create")(**RUNNER_OPTIONS[engine])
    except Unavailable as error:
        pytest.skip(str(error))


def get_lowerings(engine):
    return pkgutil.resolve_name(f"ttsconform.runners.{engine}.lowering:LOWERINGS")


def lower_powers_for_torch(x):
    square = x * x
    return square, square * x


def lower_powers_for_ort(builder, x):
    square = builder.emit("Mul", x, x)
    return square, builder.emit("Mul", square, x)


def lower_powers_for_ggml(builder, x):
    square = builder.emit("mul", x, x)
    return square, builder.emit("mul", square, x)


POWERS_LOWERINGS = {
    "torch": lower_powers_for_torch,
    "ort": lower_powers_for_ort,
    "ggml": lower_powers_for_ggml,
}


@pytest.mark.parametrize("engine", ["torch", "ort", "ggml"])
def test_table_has_an_entry_for_each_op(engine):
    assert set(get_lowerings(engine)) == set(OPS)


@pytest.mark.parametrize("engine", ["torch", "ort", GGML_ENGINE, "vulkan"])
def test_op_without_lowering_is_unsupported(engine, monkeypatch):
    monkeypatch.setitem(OPS, "new_op", replace(OPS["tanh"], name="new_op"))
    with pytest.raises(Unsupported, match=r"y \(new_op\): .* has no lowering"):
        create_runner(engine).load(build_node_graph("new_op", [(2, 8)]), {})


@pytest.mark.parametrize("engine", ["torch", "ort", GGML_ENGINE])
def test_node_with_two_outputs(engine, monkeypatch):
    schema = replace(OPS["tanh"], name="powers", extra_shape_rules=(OPS["tanh"].shape_rule,))
    monkeypatch.setitem(OPS, "powers", schema)
    monkeypatch.setitem(get_lowerings(engine), "powers", POWERS_LOWERINGS[engine])
    nodes = (
        Node("powers", ("x",), "square", extra_outputs=("cube",)),
        Node("add", ("square", "cube"), "sum"),
    )
    graph = Graph({"x": Spec((2, 4))}, {}, nodes, ("square", "cube", "sum"))
    x = np.arange(8, dtype=np.float32).reshape(2, 4)
    program = create_runner(engine).load(graph, {})
    program.write("x", x)
    program.run(lambda node_index: None)
    np.testing.assert_array_equal(program.read("square"), x**2)
    np.testing.assert_array_equal(program.read("cube"), x**3)
    np.testing.assert_array_equal(program.read("sum"), x**2 + x**3)
    program.close()
