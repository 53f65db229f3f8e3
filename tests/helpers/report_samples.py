"""Builders of synthetic runs for the report's tests, and `ttsconform report` as a function."""

import argparse
import base64

import msgspec
import numpy as np

from ttsconform.suites.results.schema import Accuracy, Audio, BackendInfo, GoldenInfo, Result, Run, SweepPoint
from ttsconform.tools.report import command

MARKUP_TEXT = (
    "</script><img src=x onerror=alert(1)> ]]> \"'&amp; | `a` **b** [c](http://example.invalid) _d_ {{ 7*7 }}"
    "\n# e\n```\x1b[31m"
)


def make_result(
    backend, op="linear", verdict="pass", *, model="qwen", stage="vocoder", node_name="a", **fields
):
    """Build a result, deriving its id unless `fields` has one."""
    kind = fields.get("kind", "replay")
    weight_type = fields.get("weight_type", "f32")
    case_id = fields.pop("id", f"{model}/{stage}/{op or 'stage'}/{node_name}/{kind}/{weight_type}")
    return Result(
        id=case_id,
        backend=backend,
        model=model,
        stage=stage,
        op=op,
        verdict=verdict,
        node_name=node_name,
        **fields,
    )


def make_run(*results, device="Card A", **fields):
    """Build a finished run of `results`, with all of its backends on `device`."""
    names = dict.fromkeys(result.backend for result in results)
    defaults = {
        "backends": [BackendInfo(name=name, device=device, driver="1.2", watchdog_s=2.0) for name in names],
        "goldens": [GoldenInfo("qwen", "seeded", "aaaa"), GoldenInfo("piper", "trained", "bbbb")],
        "tier": "smoke",
        "finished": True,
    }
    return Run(results=list(results), **defaults | fields)


def encode_samples(samples):
    """Encode `samples` as the `Audio` struct stores them."""
    return base64.b64encode(samples.astype("<f4").tobytes()).decode()


def make_sine_audio(seconds=1.0, frequency_hz=220):
    """Build a sine wave whose backend version has one click of 0.25."""
    reference = 0.5 * np.sin(2 * np.pi * frequency_hz * np.arange(int(seconds * 16000)) / 16000)
    with_click = reference.copy()
    with_click[4000] += 0.25
    return Audio(16000, encode_samples(reference), encode_samples(with_click))


def make_detailed_run():
    """Build a run of two backends on one device that fills every part of the dashboard."""
    stage_fields = {
        "has_true_widths": True,
        "frame_count": 4,
        "audio_ms": 320.0,
        "layers": [("up.0", 1e-7), ("up.1", 1e-5)],
    }
    sweep_points = [
        SweepPoint(1, "measured", 4.0, 5.0, 3.0),
        SweepPoint(7, "measured", 190.0, 200.0, 20.0),
        SweepPoint(59, "predicted", 13000.0, None, 170.0),
        SweepPoint(300, "not-reached"),
    ]
    accuracy = Accuracy(40.0, 3.0, 4096, 12, (2, 2048), [[0.1, 0.2, 40.0], [0.1, 0.1, 0.3]])
    return make_run(
        make_result("vulkan", None, time_ms=16.0, cold_ms=40.0, **stage_fields),
        make_result("vulkan", "linear", time_ms=1.0, call_count=3),
        make_result("vulkan", "conv1d", time_ms=1.0),
        make_result(
            "vulkan",
            "conv_transpose1d",
            kind="ladder",
            sweep_points=[SweepPoint(7, "measured", 2.0), SweepPoint(59, "measured", 9.0)],
        ),
        make_result("vulkan", "attention", stage="prefill"),
        make_result("vulkan", "snake"),
        make_result("vulkan", None, model="piper", audio=make_sine_audio()),
        make_result("ggml-cuda", None, time_ms=640.0, cold_ms=700.0, audio=make_sine_audio(), **stage_fields),
        make_result("ggml-cuda", "linear", time_ms=4.0, call_count=3),
        make_result(
            "ggml-cuda",
            "conv1d",
            "crash",
            message="SIGABRT",
            output="assert failed",
            replay="ttsconform run -k x",
        ),
        make_result(
            "ggml-cuda",
            "conv_transpose1d",
            "would-hang",
            kind="ladder",
            sweep_points=sweep_points,
            unit="frames",
        ),
        make_result(
            "ggml-cuda", "attention", "wrong", stage="prefill", accuracy=accuracy, diagnosis="only the tail"
        ),
        make_result("ggml-cuda", "snake", "unsupported"),
    )


def make_markup_run():
    """Build a run with HTML, Markdown and terminal escapes in every text field."""
    result_fields = dict.fromkeys(
        ["message", "diagnosis", "output", "replay", "shapes", "contract", "unit"], MARKUP_TEXT
    )
    backend_fields = dict.fromkeys(
        ["name", "device", "driver", "engine", "version", "precision"], MARKUP_TEXT
    )
    crash = make_result(
        MARKUP_TEXT,
        MARKUP_TEXT,
        "crash",
        id=MARKUP_TEXT,
        model=MARKUP_TEXT,
        stage=MARKUP_TEXT,
        **result_fields,
    )
    return make_run(
        crash,
        backends=[BackendInfo(**backend_fields)],
        tier=MARKUP_TEXT,
        problems=[MARKUP_TEXT],
        running=[(MARKUP_TEXT, MARKUP_TEXT)],
    )


def save_run(path, run):
    """Write `run` as a results file, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(msgspec.json.encode(run))
    return path


def run_report(*arguments):
    """Run `ttsconform report` in this process, and return its exit status."""
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    return command.main(parser.parse_args(list(map(str, arguments))))
