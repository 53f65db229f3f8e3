"""Generates the cases of whole stages: replays and length sweeps."""

from collections.abc import Iterator, Sequence
from functools import partial

from ttsconform.fixtures.ops.graph import WeightType
from ttsconform.golden.format import GraphTemplate, Manifest
from ttsconform.golden.store import Golden
from ttsconform.suites.cases.case_types import Case, SweepCase
from ttsconform.suites.cases.replay_cases import generate_replay_cases, generate_weight_variants
from ttsconform.suites.cases.tiers import Tier
from ttsconform.suites.cases.workload import Workload


def generate_stage_cases(golden: Golden, tier: Tier) -> list[Case]:
    """Return the stage replays of `golden`, then the length sweeps of the stages that `tier` lists."""
    manifest = golden.manifest
    replay_types = tier.true_width_stage_types if manifest.has_true_widths else tier.weight_types
    cases: list[Case] = []
    for recording in manifest.recordings:
        if recording.op is None:
            cases += generate_replay_cases(golden, recording, replay_types)
    for template in manifest.templates:
        if template.stage in tier.stage_point_counts:
            cases += _generate_sweep_cases(manifest, template, tier)
    return cases


def _has_fixed_weight_types(template: GraphTemplate) -> bool:
    """Whether the graph declares its own mixture of weight types, which a tier does not override."""
    return template.weight_type != "f32"


def _generate_sweep_cases(manifest: Manifest, template: GraphTemplate, tier: Tier) -> Iterator[SweepCase]:
    lengths = (template.lengths or (1,))[: tier.stage_point_counts[template.stage]]
    if _has_fixed_weight_types(template):
        weight_types = [template.weight_type]
    else:
        variants = generate_weight_variants(template.graph, tier.true_width_stage_types)
        weight_types = [weight_type for weight_type, _ in variants]
    for weight_type in weight_types:
        yield SweepCase(
            manifest=manifest,
            stage=template.stage,
            op=None,
            node_name="seeded",
            weight_type=weight_type,
            build_workloads=partial(_build_sweep_workloads, template, lengths, weight_type),
            has_true_widths=True,
            length_unit=template.unit,
            output_kinds=template.output_kinds,
        )


def _build_sweep_workloads(
    template: GraphTemplate, lengths: Sequence[int], weight_type: WeightType
) -> list[Workload]:
    workloads = []
    for length in lengths:
        graph = template.build_graph(length)
        if not _has_fixed_weight_types(template):
            graph = graph.with_weight_type(weight_type)
        workloads.append(Workload(graph, length=length, frame_count=_count_frames(template, length)))
    return workloads


def _count_frames(template: GraphTemplate, length: int) -> int:
    """Return the frames of audio that one run produces: none for a prefill, and one for a decoding step."""
    if template.unit == "frames":
        return length
    return 0 if template.stage == "prefill" else 1
