"""Faults of fusion, buffer reuse and races. Each op is correct alone, and whenever its tensors are read."""

from itertools import count
from typing import Any

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.graph import Graph, Node
from ttsconform.tools.scorecard import engine
from ttsconform.tools.scorecard.arithmetic import wrap_kernel
from ttsconform.tools.scorecard.variant import create_timing_fault, create_value_fault

_add_call_counter = count()


def _is_internal_node(graph: Graph, node: Node) -> bool:
    return node.output not in graph.outputs and node.inputs[0] not in graph.outputs


def _run_snake_in_place(x: Array, frequency: Array, gain: Array) -> Array:
    x[:] = engine.run_snake(x, frequency, gain)
    return x


def _add_with_race(a: Array, b: Array) -> Any:
    y = a + b
    if next(_add_call_counter) % 7 == 6:
        y[..., -4:] = a[..., -4:]
    return y


FAULTS = (
    create_value_fault(
        "reused-buffer",
        "snake",
        "it overwrites an input that a residual needs",
        _run_snake_in_place,
        node_filter=_is_internal_node,
    ),
    create_value_fault(
        "read-before-write",
        "kv_write",
        "attention is reordered ahead of the cache write",
        lambda cache, rows, positions: cache,
        node_filter=_is_internal_node,
    ),
    create_value_fault(
        "fused-norm",
        "rms_norm",
        "a fused norm outputs f16",
        wrap_kernel("rms_norm", transform_output=engine.round_to_f16),
        node_filter=_is_internal_node,
    ),
    create_value_fault(
        "race",
        "add",
        "one call in seven reads four columns too early",
        _add_with_race,
        node_filter=_is_internal_node,
    ),
    create_timing_fault(
        "host-round-trip",
        "rms_norm",
        "each call in a graph waits 20 ms for the host",
        lambda call: 0.02,
        node_filter=_is_internal_node,
    ),
)
