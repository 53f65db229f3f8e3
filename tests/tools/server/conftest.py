"""Fixtures that run `ttsconform check-server` against a local Piper server."""

import pytest
from helpers.cli_runner import run_cli_in_process
from helpers.server_checks import RELAXED_LIMITS
from helpers.speech_server import run_speech_server, synthesize_sentences

from ttsconform.tools.server import prompts


@pytest.fixture
def cached_speech(monkeypatch):
    """Fill the synthesis cache, so that the only delays are injected ones, even on a loaded machine.

    The long prompt keeps its length but repeats the passage, so that it needs no synthesis of its own.
    """
    repeat_count = len(prompts.LONG_PROMPT) // len(prompts.PASSAGE)
    monkeypatch.setattr(prompts, "LONG_PROMPT", " ".join([prompts.PASSAGE] * repeat_count))
    for text in (prompts.FIRST_SENTENCE, *prompts.WARM_SENTENCES, prompts.PASSAGE, *prompts.LAST_SENTENCES):
        synthesize_sentences(text)


@pytest.fixture
def check_server(tmp_path, cached_speech):
    """Return a function that runs the command against `handler_class`, by default with no recognizer."""

    def run_command(handler_class, *argv, recognizer="none"):
        with run_speech_server(handler_class) as server:
            completed = run_cli_in_process(
                tmp_path, "check-server", server.url, "--recognizer", recognizer, *RELAXED_LIMITS, *argv
            )
        assert len(server.requests) <= 14
        return completed

    return run_command
