"""Runs one op on values that speech has and seeded noise lacks: the whole range, silence and full scale."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from ttsconform.fixtures.ops.graph import Graph, Node, WeightType
from ttsconform.fixtures.ops.resizing import reshape_inputs, resize_length
from ttsconform.fixtures.ops.schemas import WEIGHT_INPUTS
from ttsconform.fixtures.ops.sources import create_given_source
from ttsconform.golden.format import Manifest
from ttsconform.suites.cases.tiers import Tier
from ttsconform.suites.cases.workload import Workload
from ttsconform.suites.execution.scenario_session import ScenarioCase
from ttsconform.suites.scenarios.recorded_stage import RecordedStage, create_op_case

ARITHMETIC_OPS = ("add", "mul", "scale")  # every other element-wise op is an activation
MAX_ACTIVATION_INPUT = 400.0  # the gate that produces the code predictor's activation of 1.4e5 is near 375
MAX_TRIGONOMETRIC_INPUT = 80.0  # the arguments of the vocoder's sines reach 63 rad
MIN_ACTIVATION_INPUT = 1e-20
NONLINEAR_RANGE_END = 12.0
POINTS_PER_RANGE = 512

CONSTANT_LEVEL = -0.029  # the constant signal on which an exported Kokoro returned NaN
SEGMENT_SAMPLE_COUNT = 64  # longer than any convolution's receptive field
SEGMENT_ROW_COUNT = 2


def generate_activation_sweep_cases(manifest: Manifest) -> Iterator[ScenarioCase]:
    """Yield a `sweep` case for each activation op of a model."""
    stages = manifest.templates or [recording for recording in manifest.recordings if not recording.op]
    last_uses = {
        node.op: (stage, node)
        for stage in stages
        for node in stage.graph.nodes
        if node.schema.is_elementwise and node.op not in ARITHMETIC_OPS
    }
    for op, (stage, node) in last_uses.items():
        build_workloads = partial(_build_sweep_workloads, stage.graph.extract_node(node))
        yield create_op_case(manifest, stage.stage, op, "sweep", build_workloads)


def generate_signal_level_cases(vocoder: RecordedStage, tier: Tier) -> Iterator[ScenarioCase]:
    """Yield a `silence` case for each matrix product and normalization op of a vocoder."""
    for node in vocoder.find_largest_nodes(_is_product_or_normalization):
        graph = vocoder.graph.extract_node(node)
        # A quantized product divides each block of activations by its peak, which is zero in silence.
        weight_types: tuple[WeightType, ...] = tier.weight_types if node.schema.is_linear else ("f32",)
        for weight_type in weight_types:
            if graph.with_weight_type(weight_type).get_weight_type(node) != weight_type:
                continue
            yield create_op_case(
                vocoder.golden.manifest,
                vocoder.name,
                node.op,
                "silence",
                partial(_build_signal_level_workloads, graph, weight_type),
                weight_type=weight_type,
            )


def _is_product_or_normalization(node: Node) -> bool:
    return node.schema.is_matrix_product or node.schema.is_normalization


def _build_sweep_workloads(graph: Graph) -> list[Workload]:
    (node,) = graph.nodes
    peak = MAX_TRIGONOMETRIC_INPUT if node.schema.uses_trigonometry else MAX_ACTIVATION_INPUT
    positive_values = [
        np.geomspace(MIN_ACTIVATION_INPUT, 1, POINTS_PER_RANGE),
        np.linspace(0, NONLINEAR_RANGE_END, POINTS_PER_RANGE),
        np.linspace(0, peak, POINTS_PER_RANGE),
    ]
    x = np.concatenate([positive_values, np.negative(positive_values)])  # includes +0 and -0
    shapes = {role: x.shape[:1] if role in WEIGHT_INPUTS else x.shape for role in node.roles}
    sources = {node.inputs[0]: create_given_source(x)}
    return [Workload(reshape_inputs(graph, shapes), sources, label=f"from {-peak:g} to {peak:g}")]


def _build_signal_level_workloads(graph: Graph, weight_type: WeightType) -> list[Workload]:
    """Build an input of four segments: silence, a constant, full scale, and alternating +1 and -1."""
    (node,) = graph.nodes
    segment_length = SEGMENT_SAMPLE_COUNT if node.schema.is_convolution else SEGMENT_ROW_COUNT
    graph = resize_length(graph, 4 * segment_length).with_weight_type(weight_type)
    shape = graph.specs[node.inputs[0]].shape
    alternating_signs = 1 - 2 * (np.indices(shape).sum(axis=0) % 2)
    levels = np.repeat([0.0, CONSTANT_LEVEL, 1.0, np.nan], segment_length)  # NaN marks the last segment
    if not node.schema.is_convolution:
        levels = levels[:, None]
    x = np.where(np.isnan(levels), alternating_signs, levels)
    sources = {node.inputs[0]: create_given_source(x)}
    return [Workload(graph, sources, label="on silence, a constant and full scale")]
