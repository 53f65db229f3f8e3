"""Published models through both recorders. `benchmarks/own_models.py` replays all of their cases."""

import runpy
from pathlib import Path

import pytest
from helpers.cli_runner import run_cli

from ttsconform.golden.foreign.onnx_model import record_onnx

PUBLISHED = runpy.run_path(Path(__file__).parents[3] / "benchmarks/published.py")
REPLAYED_OPS = {"piper": "conv_transpose1d", "kokoro": "layer_norm", "smollm2": "attention"}
BACKENDS = ["torch-cpu", "ort-cpu", "vulkan"]


def test_published_models_give_portable_cases_that_replay_correctly(tmp_path):
    phonemes = PUBLISHED["WORD_PHONEMES"]
    record_onnx(*PUBLISHED["download_piper"](phonemes), tmp_path / "piper", "piper")
    record_onnx(*PUBLISHED["download_kokoro"](phonemes, speed=2), tmp_path / "kokoro", "kokoro")
    coverage = PUBLISHED["record_smollm2"](tmp_path / "smollm2")
    assert coverage.covered_fraction > 0.9, str(coverage)
    assert not coverage.unknown_flop_calls, str(coverage)
    assert "gave other values" not in str(coverage)

    selection = " or ".join(f"{model}/forward/{op}/" for model, op in REPLAYED_OPS.items())
    options = [f"--golden={model}" for model in REPLAYED_OPS] + [f"--backend={name}" for name in BACKENDS]
    result = run_cli(tmp_path, "run", *options, "-k", f"replay/f32 and ({selection})")
    for backend in BACKENDS:
        verdicts = result.get_verdicts(backend=backend)
        if backend == "vulkan" and verdicts == {"not-run"}:
            pytest.skip("there is no Vulkan driver; the other two backends passed")
        replayed_models = {case["model"] for case in result.get_results(backend=backend)}
        assert replayed_models == set(REPLAYED_OPS), result.output
        assert verdicts <= {"pass", "noisy", "slow"}, result.output  # this test checks values, not latency
