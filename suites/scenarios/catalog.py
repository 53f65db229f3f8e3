"""Selects the scenarios that apply to a golden's stages in a tier."""

from collections.abc import Iterator
from functools import partial

from ttsconform.fixtures.ops.graph import WeightType
from ttsconform.golden.store import Golden
from ttsconform.suites.cases.tiers import Tier
from ttsconform.suites.execution.scenario_session import ScenarioCase
from ttsconform.suites.scenarios import (
    attention_heads,
    call_variants,
    cold_start,
    graph_rewrites,
    incremental_decoding,
    length_limits,
    long_context,
    memory_leaks,
    state_isolation,
    streaming,
    value_ranges,
)
from ttsconform.suites.scenarios.recorded_stage import RecordedStage

GENERATION_FRAME_COUNT = 100


def generate_scenario_cases(golden: Golden, tier: Tier) -> Iterator[ScenarioCase]:
    """Yield the scenario cases of `golden` in `tier`.

    The oracle is slow at true widths, so such a model gets only the activation sweeps and, in the full
    tier, `generation` and `first-audio`.
    """
    is_narrow = not golden.manifest.has_true_widths
    stages = _list_recorded_stages(golden)
    yield from value_ranges.generate_activation_sweep_cases(golden.manifest)
    if is_narrow:
        for stage in stages:
            yield from _generate_narrow_model_cases(stage, tier)
    if is_narrow or tier.select_value(False, False, True):
        for stage in stages:
            yield from _generate_teacher_forced_cases(stage, tier, is_narrow)
    if tier.select_value(False, is_narrow, True) and len(stages) > 1 and stages[-1].is_vocoder:
        yield cold_start.create_first_audio_case(stages[:-1], vocoder=stages[-1])


def _list_recorded_stages(golden: Golden) -> list[RecordedStage]:
    """Return the first recorded variant of each stage."""
    recordings = reversed(golden.manifest.recordings)
    first_variants = {recording.stage: recording for recording in recordings if not recording.op}
    return [RecordedStage(golden, recording) for recording in reversed(first_variants.values())]


def _generate_narrow_model_cases(stage: RecordedStage, tier: Tier) -> Iterator[ScenarioCase]:
    if stage.is_decoder:
        yield from attention_heads.generate_cases(stage, tier)
        yield from incremental_decoding.generate_cases(stage)
        yield from long_context.generate_cases(stage, tier)
    if stage.is_vocoder:
        yield from length_limits.generate_cases(stage, tier)
        yield from value_ranges.generate_signal_level_cases(stage, tier)
        yield from streaming.generate_cases(stage, tier)
    yield from call_variants.generate_cases(stage)
    yield from graph_rewrites.generate_cases(stage, tier)
    yield from state_isolation.generate_cases(stage, tier)
    yield from memory_leaks.generate_cases(stage, tier)


def _generate_teacher_forced_cases(
    stage: RecordedStage, tier: Tier, is_narrow: bool
) -> Iterator[ScenarioCase]:
    if stage.is_decoder:
        weight_types: tuple[WeightType, ...] = ("f32",)
        if is_narrow and tier.select_value(False, False, True):
            weight_types = ("f32", "f16", "q8_0")
        frame_count = tier.select_value(24, GENERATION_FRAME_COUNT, GENERATION_FRAME_COUNT)
        for weight_type in weight_types:
            yield incremental_decoding.create_generation_case(stage, frame_count, weight_type)
    elif stage.cache_inputs and stage.recording.frame_count == 1 and tier.select_value(False, True, True):
        # A code predictor restarts its cache in each frame, so each frame is a separate request.
        frame_count = tier.select_value(0, 4, GENERATION_FRAME_COUNT) if is_narrow else 4
        build_requests = partial(state_isolation.build_requests, stage, frame_count)
        yield stage.create_stage_case("generation", build_requests, state_isolation.run_requests)
