"""Real-time factors (seconds of computation per second of speech), and the `--realtime` check."""

from collections.abc import Sequence

from ttsconform.suites.results.schema import GoldenInfo, Result, Run

PER_FRAME_STAGES = ("talker_step", "code_predictor", "vocoder")
PIPELINE_STAGES = ("prefill", *PER_FRAME_STAGES)


def select_representative_result(results: Sequence[Result]) -> Result | None:
    """Return the whole-stage result whose time represents one stage's `results`, if there is one.

    Prefers f32 weights, and then a replay over a length sweep.
    """
    candidates = [
        result
        for result in results
        if not result.op
        and result.time_ms
        and result.has_true_widths
        and result.verdict != "wrong"
        and result.kind in ("replay", "ladder")
    ]
    return max(
        candidates, key=lambda result: (result.weight_type == "f32", result.kind == "replay"), default=None
    )


def compute_real_time_factor(result: Result | None) -> float | None:
    """Return the real-time factor of `result`, or None if it has no time or produces no speech."""
    if result is None or not result.time_ms or not result.audio_ms:
        return None
    return result.time_ms / result.audio_ms


def compute_stage_factors(
    results: Sequence[Result], declared_stages: Sequence[str] = ()
) -> dict[str, float | None]:
    """Return the real-time factor of each per-frame stage in one model's `results`; None if untimed.

    `declared_stages` are included even if they have no result.
    """
    factors = {}
    stages = [*declared_stages, *(result.stage for result in results if result.stage in PER_FRAME_STAGES)]
    for stage in dict.fromkeys(stages):
        stage_results = [result for result in results if result.stage == stage]
        factors[stage] = compute_real_time_factor(select_representative_result(stage_results))
    return factors


def list_real_time_failures(run: Run) -> list[str]:
    """Return a message for each backend and model that `run` does not show to run in real time.

    A model with an untimed stage fails, since its total is unknown.
    """
    messages = []
    for backend in run.backends:
        if not backend.unavailable:
            results = [result for result in run.results if result.backend == backend.name]
            messages += [
                f"{backend.name}: {message}" for message in _list_backend_failures(run.goldens, results)
            ]
    return messages


def _list_backend_failures(goldens: Sequence[GoldenInfo], results: Sequence[Result]) -> list[str]:
    declared_stages = {golden.model: golden.real_time_stages for golden in goldens}
    factors_by_model = {
        model: compute_stage_factors(
            [result for result in results if result.model == model], declared_stages.get(model, ())
        )
        for model in dict.fromkeys([*declared_stages, *(result.model for result in results)])
    }
    if not any(any(factors.values()) for factors in factors_by_model.values()):
        return ["--realtime found no whole stage that was timed at true widths"]
    messages = []
    for model, factors in factors_by_model.items():
        total_factor = sum(factor for factor in factors.values() if factor)
        untimed_stages = ", ".join(stage for stage, factor in factors.items() if not factor)
        if total_factor > 1:
            messages.append(f"{model} takes {total_factor:.3g} s for a second of speech")
        elif untimed_stages and (total_factor or declared_stages.get(model)):
            messages.append(
                f"--realtime has no time for the {untimed_stages} of {model}: "
                "use --tier standard, and choose models with --model"
            )
    return messages
