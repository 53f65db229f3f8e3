"""Finds the nodes of an f16 or int8 model that must stay in f32, and verifies the advice by running it."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from ttsconform.fixtures.native.onnx.model import OnnxModel
from ttsconform.fixtures.native.onnx.nodes import list_consumed_names
from ttsconform.fixtures.native.onnx.rewrites import keep_in_f32
from ttsconform.fixtures.ops.oracle.generic import is_float_tensor
from ttsconform.runners.isolation.process import WorkerFailure
from ttsconform.suites.checks.tolerance import NON_FINITE_ERROR, compute_relative_error
from ttsconform.suites.native.onnx.engine import Outputs
from ttsconform.suites.native.onnx.graph_check import GraphChecker
from ttsconform.suites.native.onnx.tensor_trace import FLOAT_TYPES, TensorTrace

NEIGHBOURHOOD_RADII = (1, 2, 3, 4, 6, 8, 12, 16, 32)
KEPT_NODE_COUNTS = (1, 2, 4, 8, 16, 32, 64, 128, 256)


class TensorError(NamedTuple):
    """The relative error of a variant's tensor, and the part of it that the tensor's inputs lack."""

    node_name: str  # in the original
    error: float
    added_error: float


def has_finite_values(outputs: Outputs) -> bool:
    """Return whether no output holds NaN or infinity."""
    return all(np.isfinite(value).all() for value in outputs.values() if is_float_tensor(value))


def advise_on_non_finite(checker: GraphChecker, origin_name: str) -> str:
    """Widen the f32 neighbourhood of the node `origin_name` until the outputs are finite."""
    model = checker.model
    element_types = checker.sweep.trace.element_types
    f16_nodes = [
        node
        for node in model.nodes
        if any(element_types.get(name) == TensorProto.FLOAT16 for name in node.output)
    ]
    if all(node.name != origin_name for node in f16_nodes):
        return ""
    candidates = []
    for radius in NEIGHBOURHOOD_RADII:
        ancestors = _find_neighbours(model, origin_name, radius, is_upstream=True)
        # An overflowed value also needs its consumers in f32, up to one that is in range again.
        descendants = _find_neighbours(model, origin_name, radius, is_upstream=False)
        for names in (ancestors, ancestors | descendants):
            candidates.append([node.name for node in f16_nodes if node.name in names])
    kept_names = find_sufficient_nodes(checker, model, candidates, has_finite_values)
    if not kept_names:
        return f"f32 in the nodes within {NEIGHBOURHOOD_RADII[-1]} edges of it does not give finite outputs"
    return f"keep these {len(kept_names)} nodes in f32, which gave finite outputs: {', '.join(kept_names)}"


def find_sufficient_nodes(
    checker: GraphChecker,
    source: OnnxModel,
    candidates: Sequence[Sequence[str]],
    is_acceptable: Callable[[Outputs], bool],
) -> Sequence[str]:
    """Return the first of `candidates` whose nodes, in f32 as in `source`, give acceptable outputs."""
    element_types = checker.sweep.trace.element_types
    for names in dict.fromkeys(map(tuple, candidates)):
        try:
            outputs = checker.run_model(model=keep_in_f32(checker.model, source, set(names), element_types))
        except WorkerFailure:
            continue  # the engine rejects this mixture of types
        if is_acceptable(outputs):
            return names
    return []


def measure_tensor_errors(
    original: OnnxModel, expected: TensorTrace, actual: TensorTrace
) -> list[TensorError]:
    """Compare the samples of the float tensors that have one name and one shape in both models."""
    inherited_errors: dict[str, float] = {}
    errors = []
    for node, input_names in zip(original.nodes, original.consumed_names, strict=True):
        input_error = max((inherited_errors.get(name, 0.0) for name in input_names), default=0.0)
        for name in node.output:
            reference = expected.summaries.get(name)
            variant = actual.summaries.get(name)
            if not reference or reference.element_type not in FLOAT_TYPES:
                continue
            inherited_errors[name] = input_error
            if variant and variant.shape == reference.shape and name not in expected.origins:
                error = compute_relative_error(variant.samples, reference.samples.astype(np.float64))
                error = NON_FINITE_ERROR if name in actual.origins else error
                inherited_errors[name] = error
                errors.append(TensorError(node.name, error, error - input_error))
    return errors


def list_kept_node_candidates(original: OnnxModel, errors: Sequence[TensorError]) -> list[list[str]]:
    """Return growing sets of the nodes that add the most error, each with the producers of its inputs."""
    ranked = sorted(
        (entry for entry in errors if entry.added_error > 0), key=lambda entry: -entry.added_error
    )
    candidates = []
    names: set[str] = set()
    for start, stop in zip((0, *KEPT_NODE_COUNTS), KEPT_NODE_COUNTS, strict=False):
        for entry in ranked[start:stop]:
            names |= _find_neighbours(original, entry.node_name, 1, is_upstream=True)
        candidates.append([node.name for node in original.nodes if node.name in names])
    return candidates


def _find_neighbours(model: OnnxModel, node_name: str, radius: int, *, is_upstream: bool) -> set[str]:
    """Return the names of the node and of its ancestors or descendants within `radius` edges."""
    producers: Mapping[str, str] = {name: node.name for name, node in model.producers.items()}
    edges = [
        (node.name, producers[name]) if is_upstream else (producers[name], node.name)
        for node in model.nodes
        for name in list_consumed_names(node)
        if name in producers
    ]
    names = {node_name}
    for _ in range(radius):
        names |= {target for source, target in edges if source in names}
    return names
