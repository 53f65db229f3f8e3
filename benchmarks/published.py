"""Published models with one input each, for the benchmarks and tests of the two recorders."""

import json
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.golden.foreign.coverage import Coverage

PIPER_REPOSITORY = "rhasspy/piper-voices"
PIPER_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
KOKORO_REPOSITORY = "onnx-community/Kokoro-82M-v1.0-ONNX"
SMOLLM2_REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The quick brown fox jumps over the lazy dog. This is a test of"
SENTENCE_PHONEMES = "ðə kwˈɪk bɹˈaʊn fˈɒks dʒˈʌmps ˌəʊvə ðə lˈeɪzi dˈɒɡ."  # noqa: RUF001 (it is IPA)
WORD_PHONEMES = "fˈɒks"  # noqa: RUF001

type OnnxModel = tuple[Path, dict[str, Array]]


def download_piper(phonemes: str = SENTENCE_PHONEMES, voice: str = PIPER_VOICE) -> OnnxModel:
    """Return the path of a Piper voice, and its inputs for `phonemes` with the noise scales at 0."""
    phoneme_ids = _download_json(PIPER_REPOSITORY, f"{voice}.json")["phoneme_id_map"]
    symbols = "_".join(f"^{phonemes}$")
    ids = np.array([[token_id for symbol in symbols for token_id in phoneme_ids[symbol]]], np.int64)
    inputs = {"input": ids, "input_lengths": np.array([ids.size]), "scales": np.array([0, 1, 0], np.float32)}
    return Path(hf_hub_download(PIPER_REPOSITORY, voice)), inputs


def download_kokoro(
    phonemes: str = SENTENCE_PHONEMES, speed: float = 1, file_name: str = "onnx/model.onnx"
) -> OnnxModel:
    """Return the path of Kokoro, and its inputs for `phonemes` with a seeded style vector as the voice."""
    phoneme_ids = _download_json(KOKORO_REPOSITORY, "tokenizer.json")["model"]["vocab"]
    inputs = {
        "input_ids": np.array([[0, *(phoneme_ids[symbol] for symbol in phonemes), 0]], np.int64),
        "style": np.random.RandomState(0).normal(0, 0.1, (1, 256)).astype(np.float32),
        "speed": np.array([speed], np.float32),
    }
    return Path(hf_hub_download(KOKORO_REPOSITORY, file_name)), inputs


def record_smollm2(output_directory: Path) -> Coverage:
    """Record SmolLM2's prefill of PROMPT and one decoding step."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from ttsconform.golden.foreign.pytorch import record_module

    model = AutoModelForCausalLM.from_pretrained(SMOLLM2_REPOSITORY, dtype=torch.float32)
    ids = AutoTokenizer.from_pretrained(SMOLLM2_REPOSITORY)(PROMPT, return_tensors="pt")
    with record_module(model, output_directory, "smollm2") as coverage:
        model.generate(**ids, max_new_tokens=2, do_sample=False)
    return coverage


def _download_json(repository: str, name: str) -> dict:
    return json.loads(Path(hf_hub_download(repository, name)).read_bytes())
