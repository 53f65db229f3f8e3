"""Converts a reference model's runs into recordings, and its length sweeps into graph templates.

This file determines a golden's content, so its source is part of every fingerprint.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from ttsconform.fixtures.errors import InputError
from ttsconform.fixtures.models.reference import LengthSweep, StageRun
from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.graph import Graph, Node
from ttsconform.fixtures.ops.oracle.propagation import compute_exact_outputs
from ttsconform.fixtures.ops.schemas import Shape
from ttsconform.golden.format import GraphTemplate, Recording
from ttsconform.golden.recording.writer import GoldenWriter

# Relative to an output's peak. A larger error means that the reference is wrong, or that the weights
# amplify rounding errors so much that a stage's verdict would be meaningless.
MAX_REFERENCE_ERROR = 1e-3
MIN_STANDARD_DEVIATION = 1e-6
MAX_CLIPPED_FRACTION = 0.25


class _NodeCall(NamedTuple):
    run: StageRun
    node: Node


def build_stage_recording(run: StageRun, writer: GoldenWriter) -> Recording:
    """Store a run's inputs, weights and outputs, with the oracle's float64 outputs.

    Raise InputError if an output is degenerate or differs from the oracle's.
    """
    graph = run.graph
    for name in graph.outputs:
        _reject_degenerate_output(run, name)
    tensor_keys = _store_leaves(run, graph, writer)
    sources = {name: writer.get_source(key) for name, key in tensor_keys.items()}
    exact_outputs = compute_exact_outputs(graph, sources)
    for name in graph.outputs:
        _check_reference_error(run, name, exact_outputs[name])
    prefix = f"{run.stage}/{run.variant}"
    reference_keys = {name: writer.add_tensor(f"{prefix}/{name}", run.values[name]) for name in graph.outputs}
    oracle_keys = {
        name: writer.add_tensor(f"{prefix}/{name}/f64", exact_outputs[name]) for name in graph.outputs
    }
    return Recording(
        stage=run.stage,
        name=run.variant,
        graph=graph,
        tensors=tensor_keys,
        reference=reference_keys,
        oracle=oracle_keys,
        output_kinds=run.output_kinds,
        frame_count=run.frame_count,
    )


def build_op_recordings(runs: Sequence[StageRun], writer: GoldenWriter) -> list[Recording]:
    """Record, for each op signature in the `runs` of one stage, the call with the largest values."""
    calls_by_signature: defaultdict[Hashable, list[_NodeCall]] = defaultdict(list)
    for run in runs:
        for node in run.graph.nodes:
            input_specs = tuple(run.graph.specs[name] for name in node.inputs)
            signature = (node.op, frozenset(node.attrs.items()), input_specs)
            calls_by_signature[signature].append(_NodeCall(run, node))
    recordings = []
    for calls in calls_by_signature.values():
        run, node = max(calls, key=_compute_peak_magnitudes)
        graph = run.graph.extract_node(node)
        recording = Recording(
            stage=run.stage,
            name=node.output if len(runs) == 1 else f"{node.output}.{run.variant}",
            graph=graph,
            tensors=_store_leaves(run, graph, writer),
            op=node.op,
            call_count=sum(call.run.variant == run.variant for call in calls),
        )
        recordings.append(recording)
    return recordings


def build_graph_template(sweep: LengthSweep) -> GraphTemplate:
    """Derive a stage's template by tracing it at two consecutive lengths, and verify it at the longest."""
    first_length = sweep.lengths[0] if sweep.lengths else 1
    run = sweep.trace_stage(first_length)
    longer_inputs = sweep.trace_stage(first_length + 1).graph.inputs
    growth = {
        name: _subtract_shapes(longer_inputs[name].shape, spec.shape)
        for name, spec in run.graph.inputs.items()
        if spec != longer_inputs[name]
    }
    template = GraphTemplate(
        stage=run.stage,
        unit=sweep.unit,
        lengths=sweep.lengths,
        graph=run.graph,
        growth=growth,
        output_kinds=run.output_kinds,
    )
    if sweep.lengths:
        last_length = sweep.lengths[-1]
        if template.build_graph(last_length) != sweep.trace_stage(last_length).graph:
            raise ValueError(f"the length changes more of {run.stage} than the shapes of its inputs")
    return template


def _subtract_shapes(larger: Shape, smaller: Shape) -> Shape:
    return tuple(large - small for large, small in zip(larger, smaller, strict=True))


def _reject_degenerate_output(run: StageRun, name: str) -> None:
    values = run.values[name]
    if not np.isfinite(values).all():
        problem = "holds NaN or infinity"
    elif values.size > 1 and values.std() < MIN_STANDARD_DEVIATION:
        problem = "is constant"
    elif run.output_kinds.get(name) == "audio" and np.mean(np.abs(values) >= 1) > MAX_CLIPPED_FRACTION:
        problem = "is largely clipped"
    else:
        return
    raise InputError(f"these weights would test nothing: in {run.stage}, {name} {problem}")


def _check_reference_error(run: StageRun, name: str, exact: Array) -> None:
    # Real speech may start with a pause, so the error of audio is relative to full scale.
    peak = 1 if run.output_kinds.get(name) == "audio" else np.abs(exact).max()
    error = np.abs(run.values[name] - exact).max() / peak
    if not error <= MAX_REFERENCE_ERROR:  # also rejects NaN
        raise InputError(f"in {run.stage}, the reference's {name} is off float64 by {error:.1e} of its range")


def _store_leaves(run: StageRun, graph: Graph, writer: GoldenWriter) -> dict[str, str]:
    """Store the inputs and weights of `graph`, and return the key of each."""
    prefix = f"{run.stage}/{run.variant}"
    input_keys = {name: writer.add_tensor(f"{prefix}/{name}", run.values[name]) for name in graph.inputs}
    weight_keys = {name: writer.add_weight(name, run.values[name]) for name in graph.weights}
    return input_keys | weight_keys


def _compute_peak_magnitudes(call: _NodeCall) -> tuple[float, float]:
    """Return the call's largest input or output activation and, to break ties, its largest position or id."""
    graph = call.run.graph
    peaks_by_dtype: defaultdict[str, float] = defaultdict(float)
    for name in (*call.node.inputs, *call.node.outputs):
        if name not in graph.weights:
            dtype = graph.specs[name].dtype
            peak = float(np.abs(call.run.values[name]).max())
            peaks_by_dtype[dtype] = max(peaks_by_dtype[dtype], peak)
    return peaks_by_dtype["f32"], peaks_by_dtype["i32"]
