"""Helpers for the tests of models and goldens."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from ttsconform.golden.store import SMOKE_DIRECTORY

NARROW_MODEL = "qwen3-tts-narrow"
NARROW_DIRECTORY = SMOKE_DIRECTORY / NARROW_MODEL
# Never record this golden again: later releases must open it.
FORMAT_1_DIRECTORY = Path(__file__).parents[1] / "formats" / "golden-1"
STAGE_NAMES = ["prefill", "talker_step", "code_predictor", "vocoder"]


def compute_relative_error(actual, expected):
    """Return the largest absolute error, as a fraction of the peak of `expected`."""
    return float(np.abs(actual - expected).max() / np.abs(expected).max())


def find_stage_recording(golden, stage, variant=None):
    """Return the whole-stage recording of `stage` named `variant`, or the first if `variant` is None."""
    return next(
        recording
        for recording in golden.manifest.recordings
        if recording.stage == stage and recording.op is None and variant in (None, recording.name)
    )


def read_inputs(golden, recording):
    """Return the recording's inputs by name."""
    return {name: golden.tensor(recording.tensors[name]) for name in recording.graph.inputs}


def read_reference_outputs(golden, recording):
    """Return the outputs that PyTorch computed, in the graph's order."""
    return [golden.tensor(recording.reference[name]) for name in recording.graph.outputs]


def get_sources(golden, recording):
    """Return the sources of the recording's inputs and weights by name."""
    return {name: golden.get_source(key) for name, key in recording.tensors.items()}


def start_python(code, **environment):
    """Start a Python process that runs `code` with extra environment variables and piped output."""
    return subprocess.Popen(
        [sys.executable, "-c", code],
        env=os.environ | {name: str(value) for name, value in environment.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        errors="replace",
    )
