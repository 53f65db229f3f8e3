"""Transcribes responses, and compares them with their requests' texts."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ttsconform.suites.checks.transcript_check import check_transcript
from ttsconform.tools.server.client import RequestError
from ttsconform.tools.server.synthesis import Synthesis, check_speaking_rate

if TYPE_CHECKING:
    from ttsconform.tools.server.recognizer import SpeechRecognizer

DEFAULT_CHECKPOINT = "facebook/wav2vec2-base-960h"
NO_CHECKPOINT = "none"


class RecognizerUnavailableError(Exception):
    """No speech recognizer could be loaded."""


class WordChecker:
    """Checks words with the recognizer in `checkpoint`. If that is unavailable, every check raises."""

    def __init__(self, checkpoint: str) -> None:
        self._checkpoint = checkpoint
        self._recognizer: SpeechRecognizer | None = None
        self._unavailable_reason = f"--recognizer is {NO_CHECKPOINT}" if checkpoint == NO_CHECKPOINT else ""

    def check_words(self, syntheses: Sequence[Synthesis]) -> str:
        """Return a summary, or raise `RequestError` for the first of `syntheses` with the wrong words."""
        recognizer = self._get_recognizer()
        error_count = letter_count = 0
        for synthesis in syntheses:
            check_speaking_rate(synthesis)  # bounds the time of the transcription
            waveform = synthesis.waveform
            transcript = recognizer.transcribe_waveform(waveform)
            result = check_transcript(synthesis.text, transcript, waveform.samples, waveform.sample_rate)
            if result.problem:
                opening = " ".join(synthesis.text.split()[:4])
                raise RequestError(
                    "wrong", f'{result.problem} ({synthesis.response_format}, "{opening} ...")'
                )
            error_count += result.error_count
            letter_count += result.letter_count
        return f"the words match, with {error_count:,} of {letter_count:,} letters misrecognized"

    def _get_recognizer(self) -> "SpeechRecognizer":
        """Return the recognizer. It is loaded on first use, so that a usage error is reported at once."""
        if self._recognizer is None and not self._unavailable_reason:
            self._load_recognizer()
        if self._recognizer is None:
            raise RecognizerUnavailableError(f"the words are not checked: {self._unavailable_reason}")
        return self._recognizer

    def _load_recognizer(self) -> None:
        try:
            from ttsconform.tools.server.recognizer import SpeechRecognizer

            self._recognizer = SpeechRecognizer(self._checkpoint)
        except ImportError as error:
            self._unavailable_reason = f"install ttsconform's extra `asr` ({error})"
        except Exception as error:  # the errors of transformers and of the hub share no base class
            cause = str(error).strip().partition("\n")[0]
            self._unavailable_reason = f"--recognizer {self._checkpoint} failed to load: {cause}"
