"""`ttsconform check-server` with the default recognizer, on Piper speech with one injected fault."""

import re
import shlex
import sys
from functools import cache

import numpy as np
import pytest
from helpers.cli_runner import run_cli_in_process
from helpers.doc_examples import list_code_blocks
from helpers.server_checks import ShortInputHandler, get_failures
from helpers.speech_server import SpeechHandler, decode_pcm, run_speech_server

from ttsconform.fixtures.models.checkpoint import locate_checkpoint_file
from ttsconform.fixtures.models.piper import SAMPLE_RATE
from ttsconform.tools.server import prompts
from ttsconform.tools.server.word_checker import DEFAULT_CHECKPOINT

CHECKPOINT_FILE_NAMES = (
    "config.json",
    "model.safetensors",
    "preprocessor_config.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
    "vocab.json",
)


@pytest.fixture(scope="module")
def create_memoized_recognizer():
    """Return a factory of the real recognizer that loads it once and transcribes equal segments once."""
    from ttsconform.tools.server.recognizer import SpeechRecognizer

    paths = [locate_checkpoint_file(DEFAULT_CHECKPOINT, name) for name in CHECKPOINT_FILE_NAMES]
    transcripts = {}

    class MemoizedRecognizer(SpeechRecognizer):
        def transcribe_segment(self, segment):
            key = segment.samples.tobytes()
            if key not in transcripts:
                transcripts[key] = super().transcribe_segment(segment)
            return transcripts[key]

    return cache(lambda _: MemoizedRecognizer(str(paths[0].parent)))


@pytest.fixture
def check_words(check_server, create_memoized_recognizer, monkeypatch):
    monkeypatch.setattr("ttsconform.tools.server.recognizer.SpeechRecognizer", create_memoized_recognizer)
    return lambda handler_class: check_server(handler_class, recognizer=DEFAULT_CHECKPOINT)


@pytest.mark.usefixtures("check_words")
def test_documented_example_passes_every_check(tmp_path):
    (_, command), (_, expected_output) = list_code_blocks("server.md", "Example")
    assert "http://127.0.0.1:8000" in command
    with run_speech_server() as server:
        _, *argv = shlex.split(command.replace("http://127.0.0.1:8000", server.url))
        completed = run_cli_in_process(tmp_path, *argv)
    verdicts = [result["verdict"] for result in completed.get_results()]
    assert (completed.exit_status, verdicts) == (0, ["pass"] * 11), completed.output
    for line in expected_output.splitlines():
        assert re.search(".*".join(map(re.escape, line.split("..."))), completed.output), line
    assert [path for path, _, _ in server.requests] == ["/v1/audio/speech"] * 13
    assert "alike sample for sample" in completed.output
    assert server.url not in (tmp_path / "ttsconform-results/index.html").read_text("utf-8")


def generate_hiss(sample_count):
    """Return low-pass noise, which has the autocorrelation of speech."""
    return np.convolve(np.random.default_rng(0).normal(0, 1000, sample_count), np.ones(8), "same")


def generate_tone(sample_count):
    return 8000 * np.sin(2 * np.pi * 440 * np.arange(sample_count) / SAMPLE_RATE)


def loop_syllable(samples, sample_count):
    return np.resize(samples[SAMPLE_RATE // 4 : SAMPLE_RATE // 2], sample_count)


def remove_last_word(samples):
    """Replace the last 0.5 s of speech by silence, so that the audio still decays."""
    end_index = np.flatnonzero(np.abs(samples) > 1000)[-1] - SAMPLE_RATE // 2
    return np.pad(samples[:end_index], (0, SAMPLE_RATE // 4))


FAULTS_BY_NAME = {
    "hiss": lambda samples: generate_hiss(len(samples)),
    "tone": lambda samples: generate_tone(len(samples)),
    "looped-syllable": lambda samples: loop_syllable(samples, len(samples)),
    "first-half": lambda samples: samples[: len(samples) // 2],
    "last-word-missing": remove_last_word,
    "trailing-hiss": lambda samples: np.concatenate([samples, generate_hiss(2 * SAMPLE_RATE)]),
    "trailing-loop": lambda samples: np.concatenate([samples, loop_syllable(samples, 2 * SAMPLE_RATE)]),
}


@pytest.mark.parametrize("fault_name", FAULTS_BY_NAME)
def test_fault_in_every_response_is_wrong(check_words, fault_name):
    class FaultyHandler(ShortInputHandler):
        def synthesize_chunks(self, text):
            samples = decode_pcm(b"".join(super().synthesize_chunks(text)))
            return [FAULTS_BY_NAME[fault_name](samples).astype("<i2").tobytes()]

    completed = check_words(FaultyHandler)
    assert (completed.exit_status, get_failures(completed)) == (1, {"words": "wrong"}), completed.output


@pytest.mark.parametrize(
    ("sentence_indices", "message"),
    [([0, 2, 3], 'expected "farmers bring apples'), ([0, 1, 1, 2, 3], "expected nothing")],
    ids=["dropped", "repeated"],
)
def test_sentence_dropped_or_repeated_only_in_streams_is_wrong(check_words, sentence_indices, message):
    class FaultyStreamHandler(ShortInputHandler):
        def stream_chunks(self, chunks):
            super().stream_chunks([chunks[index] for index in sentence_indices])

    (result,) = check_words(FaultyStreamHandler).get_results(op="words")
    assert result["verdict"] == "wrong"
    assert message in result["message"]
    assert "(pcm, " in result["message"]


def test_limit_of_2048_frames_fails_the_long_prompt(check_words):
    max_bytes = 2 * round(2048 / 12.5 * SAMPLE_RATE)  # at 12.5 frames a second

    class FrameLimitHandler(SpeechHandler):
        def synthesize_chunks(self, text):
            return [b"".join(super().synthesize_chunks(text))[:max_bytes]]

    completed = check_words(FrameLimitHandler)
    assert (completed.exit_status, get_failures(completed)) == (1, {"long_prompt": "wrong"})
    assert "the speech is truncated: at word" in completed.output


def assert_words_not_checked(completed, reason):
    assert (completed.exit_status, get_failures(completed)) == (1, {}), completed.output
    unchecked_results = completed.get_results(verdict="not-run")
    assert [result["op"] for result in unchecked_results] == ["long_prompt", "words"]
    for result in unchecked_results:
        assert "the words are not checked" in result["message"]
        assert reason in result["message"]


def test_disabled_recognizer_fails_the_run(check_server):
    assert_words_not_checked(check_server(SpeechHandler, recognizer="none"), "--recognizer is none")


def test_missing_library_fails_the_run(check_server, monkeypatch):
    monkeypatch.delitem(sys.modules, "ttsconform.tools.server.recognizer", raising=False)
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert_words_not_checked(check_server(SpeechHandler, recognizer=DEFAULT_CHECKPOINT), "extra `asr`")


def test_directory_without_a_model_fails_the_run(check_server, tmp_path):
    assert_words_not_checked(check_server(SpeechHandler, recognizer=tmp_path), "failed to load")


def test_long_prompt_fits_the_api_limit():
    assert 3800 < len(prompts.LONG_PROMPT) <= 4096
