"""Finds where NaN arises in a run of the whole graph, when the node-by-node run is finite.

An engine may keep f32 between f16 nodes, so the two runs round differently. One additional output leaves
all that precedes it unchanged, so the search reads one tensor in each run.
"""

from functools import cache

import numpy as np
from onnx import NodeProto

from ttsconform.fixtures.native.onnx.model import OnnxModel
from ttsconform.fixtures.native.onnx.nodes import list_consumed_names
from ttsconform.fixtures.native.onnx.rewrites import add_outputs
from ttsconform.suites.native.onnx.graph_check import GraphChecker
from ttsconform.suites.native.onnx.tensor_trace import FLOAT_TYPES


def find_non_finite_origin(checker: GraphChecker, output_name: str) -> NodeProto:
    """Return an ancestor of the non-finite `output_name` that is non-finite, and whose inputs are finite."""
    model = checker.model
    trace = checker.sweep.trace
    element_types = trace.element_types

    @cache
    def is_non_finite(name: str) -> bool:
        outputs = checker.run_model(model=add_outputs(model, {name: element_types[name]}))
        # An infinity that the node-by-node run has too is harmless, since that run ends finite.
        is_invalid = np.isnan(outputs[name]) if name in trace.origins else ~np.isfinite(outputs[name])
        return bool(is_invalid.any())

    def is_candidate(name: str) -> bool:
        is_float = element_types.get(name) in FLOAT_TYPES
        has_harmless_nan = name in trace.origins and trace.origins[name].is_nan
        return is_float and name in model.producers and not has_harmless_nan

    def has_small_divisor(name: str) -> bool:
        node = model.producers[name]
        return node.op_type == "Div" and trace.amplified_names.get(node.input[1]) == "Div"

    # The divisions by a value near zero are the likeliest origins. Without one, bisect.
    candidates = list(filter(is_candidate, _list_ancestors(model, output_name)))
    bad_name = next(filter(is_non_finite, filter(has_small_divisor, candidates)), output_name)
    finite_names: set[str] = set()
    while input_name := next(
        filter(is_non_finite, filter(is_candidate, list_consumed_names(model.producers[bad_name]))), None
    ):
        bad_name = input_name
        while candidates := [
            name
            for name in _list_ancestors(model, bad_name)
            if is_candidate(name) and name not in finite_names
        ]:
            pivot = candidates[len(candidates) // 2]
            if is_non_finite(pivot):
                bad_name = pivot
            else:
                finite_names.update([pivot, *_list_ancestors(model, pivot)])
    return model.producers[bad_name]


def _list_ancestors(model: OnnxModel, tensor_name: str) -> list[str]:
    """Return the computed tensors that `tensor_name` depends on, in graph order."""
    names = {tensor_name}
    for node, input_names in zip(reversed(model.nodes), reversed(model.consumed_names), strict=True):
        if not names.isdisjoint(node.output):
            names.update(input_names)
    return [name for name in model.producers if name in names and name != tensor_name]
