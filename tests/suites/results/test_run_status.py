"""What makes a run red besides a failed case: real time, a baseline and `--require`."""

import pytest

from ttsconform.suites.results.baseline import list_regressions
from ttsconform.suites.results.real_time import list_real_time_failures
from ttsconform.suites.results.run_status import list_run_failures
from ttsconform.suites.results.schema import BackendInfo, GoldenInfo, Result, Run, SweepPoint


@pytest.mark.parametrize(
    ("vocoder_ms", "expected_message"), [(30, ""), (50, "takes 1.12 s"), (None, "no time for")]
)
def test_real_time_adds_up_the_stages(vocoder_ms, expected_message):
    stage_fields = {"op": None, "has_true_widths": True, "audio_ms": 80}
    run = build_run(stage="talker_step", time_ms=40, **stage_fields)
    run.results += build_run(stage="vocoder", time_ms=vocoder_ms, **stage_fields).results
    matches = [expected_message in line for line in list_real_time_failures(run)]
    assert matches == ([True] if expected_message else [])


def build_run(device="card", required=False, **fields):
    fields = {
        "id": "m/s/op",
        "backend": "b",
        "model": "m",
        "stage": "s",
        "op": "op",
        "verdict": "pass",
    } | fields
    return Run(
        results=[Result(**fields)],
        backends=[BackendInfo(name="b", device=device, required=required)],
        finished=True,
    )


def test_a_baseline_compares_times_on_one_device_at_one_length():
    before = build_run(time_ms=10)
    assert list_regressions(before, build_run(time_ms=25))
    assert not list_regressions(before, build_run(time_ms=15))
    assert not list_regressions(before, build_run("another card", time_ms=25))
    assert not list_regressions(before, build_run(time_ms=25, busy=True))
    assert list_regressions(before, build_run(id="another case"))
    short = [SweepPoint(1, "measured", 10)]
    long = [SweepPoint(1, "measured", 10), SweepPoint(4, "measured", 40)]
    assert not list_regressions(
        build_run(time_ms=10, sweep_points=short), build_run(time_ms=40, sweep_points=long)
    )


def test_a_required_backend_with_no_conclusive_time_is_red():
    run = build_run(required=True, time_ms=0.1, ceiling_ms=10)
    run.results += build_run(verdict="noisy", has_true_widths=True, time_ms=9, ceiling_ms=10).results
    assert list_run_failures(run)
    run.results += build_run(has_true_widths=True, time_ms=1, ceiling_ms=10).results
    assert not list_run_failures(run)


def test_one_noisy_narrow_case_among_passes_is_green():
    run = build_run(required=True, time_ms=0.1)
    run.results += build_run(verdict="noisy", time_ms=11).results
    assert not list_run_failures(run)


@pytest.mark.parametrize(
    "other_results", [[], [{"verdict": "too-large"}], [{"stage": "forward", "time_ms": 1}]]
)
def test_real_time_needs_a_time_for_each_stage_of_each_model(other_results):
    stage_fields = {"op": None, "has_true_widths": True}
    run = build_run(stage="vocoder", time_ms=1, audio_ms=80, **stage_fields)
    run.goldens = [GoldenInfo("m", "seeded", "", real_time_stages=["vocoder"])]
    assert not list_real_time_failures(run)
    run.goldens.append(GoldenInfo("other", "seeded", "", real_time_stages=["forward"]))
    for fields in other_results:
        run.results += build_run(**{"model": "other", "stage": "forward", **stage_fields, **fields}).results
    (message,) = list_real_time_failures(run)
    assert "no time for the forward of other" in message
