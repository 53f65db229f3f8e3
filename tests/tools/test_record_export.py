"""`ttsconform record --export` writes a checkpoint that the official code loads, and loses no user's file."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from helpers.cli_runner import run_cli_in_process
from helpers.golden_support import NARROW_MODEL
from safetensors.numpy import load_file

OFFICIAL_PYTHON = os.environ.get("TTSCONFORM_OFFICIAL_PYTHON")
LOADER_PATH = Path(__file__).parents[1] / "fixtures/models/official/load_exported_qwen3_tts.py"


def run_export(directory):
    return run_cli_in_process(directory, "record", "--model", NARROW_MODEL, "--export", directory)


@pytest.mark.skipif(not OFFICIAL_PYTHON, reason="set TTSCONFORM_OFFICIAL_PYTHON: see docs/models.md")
def test_official_code_generates_reference_codes_from_export(tmp_path):
    from ttsconform.fixtures.models.qwen3_tts.prompt import DEFAULT_TEXT_IDS

    output = run_export(tmp_path).output
    text = output.partition("speaker ryan: ")[2].splitlines()[0]
    checkpoint = output.partition("released layout: ")[2].splitlines()[0]
    process = subprocess.run([OFFICIAL_PYTHON, LOADER_PATH, checkpoint, text], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert "newly initialized" not in process.stderr
    generation = json.loads(process.stdout.splitlines()[-1])
    assert generation["ids"][:-5] == [151_644, 77_091, 198, *DEFAULT_TEXT_IDS]
    vocoder_inputs = load_file(tmp_path / "vocoder.chunk.inputs.safetensors")
    assert generation["codes"] == [vocoder_inputs[f"codes.{group}"][0] for group in range(16)]


def test_directory_with_user_weights_is_refused(tmp_path):
    (tmp_path / "weights.safetensors").write_text("mine")
    completed = run_export(tmp_path)
    assert completed.exit_status == 2
    assert "weights.safetensors, which no export wrote" in completed.output
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_earlier_export_is_replaced_unless_user_added_a_file(tmp_path):
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "checkpoints/old.json").touch()
    (tmp_path / "ttsconform-export.txt").write_text(
        "ttsconform-export.txt\ncheckpoints\ncheckpoints/old.json\n"
    )
    assert run_export(tmp_path).exit_status == 0
    assert not (tmp_path / "checkpoints/old.json").exists()
    (tmp_path / "checkpoints/model.gguf").touch()
    completed = run_export(tmp_path)
    assert completed.exit_status == 2
    assert "model.gguf, which no export wrote" in completed.output
