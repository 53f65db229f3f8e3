"""The server checks, in the order in which their requests are sent."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from statistics import median
from typing import NamedTuple

import numpy as np

from ttsconform.fixtures.errors import InputError
from ttsconform.fixtures.ops.oracle import ExpectedValue
from ttsconform.suites.checks.roofline import compute_cold_ceiling
from ttsconform.suites.checks.slowdown_check import compute_slowdown_ceiling
from ttsconform.suites.checks.tolerance import compare_values
from ttsconform.suites.results.formatting import format_duration
from ttsconform.suites.results.schema import Verdict
from ttsconform.tools.server import prompts
from ttsconform.tools.server.api_key import API_KEY_VARIABLE
from ttsconform.tools.server.audio import DEFAULT_PCM_SAMPLE_RATE, Waveform
from ttsconform.tools.server.client import RequestError, RequestErrorKind
from ttsconform.tools.server.synthesis import Synthesis, Synthesizer
from ttsconform.tools.server.word_checker import RecognizerUnavailableError, WordChecker

MAX_DURATION_RATIO = 1.5  # between two syntheses of one text by a server that samples
MAX_LONG_DURATION_RATIO = 2.0  # against short sentences, which have more silence at their ends
STREAM_SIGMA = 0.02  # relative to the signal's RMS: far above rounding, and far below a click
CONCLUSIVE_STALL_FACTOR = 3  # a pause of this many times its ceiling needs no second measurement
DENSE_PROMPT_COST_FACTOR = 8
VERDICTS_BY_ERROR_KIND: dict[RequestErrorKind, Verdict] = {
    "unreachable": "not-run",
    "refused": "not-run",
    "declined": "unsupported",
    "streaming-disabled": "unsupported",
    "crash": "crash",
    "hang": "hang",
    "wrong": "wrong",
}


class ServerLimits(NamedTuple):
    """The limits from the command line."""

    max_first_audio_seconds: float
    max_real_time_factor: float
    max_stall_seconds: float


class ServerCheckResult(NamedTuple):
    """The outcome of one check."""

    verdict: Verdict
    message: str
    seconds: float | None = None
    ceiling_seconds: float | None = None


class MissingPrerequisiteError(Exception):
    """A check needs data that an earlier check failed to get."""


class ServerChecker:
    """Runs the checks. It sends at most 14 requests, one at a time, and never repeats a failed one."""

    def __init__(self, synthesizer: Synthesizer, word_checker: WordChecker, limits: ServerLimits) -> None:
        self._synthesizer = synthesizer
        self._word_checker = word_checker
        self._limits = limits
        self._cold_synthesis: Synthesis | None = None
        self._warm_syntheses: list[Synthesis] = []
        self._streams: list[Synthesis] = []
        self._passages: list[Synthesis] = []  # streamed and whole, each with its final sample rate
        self._last_syntheses: list[Synthesis] = []

    def list_checks(self) -> list[tuple[str, Callable[[], ServerCheckResult]]]:
        """Return each check's name and function. Run them in this order: later ones use earlier responses."""
        return [
            ("valid_audio", self._check_valid_audio),
            ("first_request", self._check_first_request),
            ("real_time_factor", self._check_real_time_factor),
            ("stalls", self._check_stalls),
            ("first_audio", self._check_first_audio),
            ("stream_vs_whole", self._check_stream_against_whole),
            ("dense_prompt", self._check_dense_prompt),
            ("long_prompt", self._check_long_prompt),
            ("still_alive", self._check_liveness),
            ("slowdown", self._check_slowdown),
            ("words", self._check_words),
        ]

    def _synthesize_sentences(self, texts: Sequence[str]) -> list[Synthesis]:
        with _require_acceptance():
            return [self._synthesizer.synthesize_sentence(text) for text in texts]

    def _require_valid_audio(self) -> None:
        if not self._warm_syntheses:
            raise MissingPrerequisiteError("it needs valid audio")

    def _check_valid_audio(self) -> ServerCheckResult:
        try:
            self._cold_synthesis = self._synthesizer.synthesize_sentence(prompts.FIRST_SENTENCE)
        except RequestError as error:
            message = f"{self._synthesizer.display_url}: {error}"
            if error.kind == "unreachable":
                raise InputError(message) from None
            if error.kind in ("refused", "declined"):
                raise InputError(
                    f"{message} Check the URL, --model, --voice and {API_KEY_VARIABLE}."
                ) from None
            raise
        self._warm_syntheses = self._synthesize_sentences(prompts.WARM_SENTENCES)
        self._synthesizer.seconds_per_character = max(
            warm.response.elapsed_seconds / len(warm.text) for warm in self._warm_syntheses
        )
        sentence_count = 1 + len(self._warm_syntheses)
        sample_rate = self._cold_synthesis.waveform.sample_rate
        return ServerCheckResult("pass", f"{sentence_count} sentences gave sound at {sample_rate:,} Hz")

    def _check_first_request(self) -> ServerCheckResult:
        cold, *warm_syntheses = self._list_first_syntheses()
        warm_factor = max(warm.real_time_factor for warm in warm_syntheses)
        ceiling = compute_cold_ceiling(warm_factor * cold.waveform.duration_seconds, is_new_shape=False)
        return _check_time(
            "the first request took", cold.response.elapsed_seconds, ceiling.seconds, ceiling.reason
        )

    def _check_real_time_factor(self) -> ServerCheckResult:
        self._require_valid_audio()
        fastest = min(self._warm_syntheses, key=lambda warm: warm.real_time_factor)
        limit = self._limits.max_real_time_factor
        return ServerCheckResult(
            "slow" if fastest.real_time_factor > limit else "pass",
            f"{fastest.real_time_factor:.3g} s for a second of speech at best, against {limit:g} (--max-rtf)",
            seconds=fastest.response.elapsed_seconds,
            ceiling_seconds=limit * fastest.waveform.duration_seconds,
        )

    def _check_stalls(self) -> ServerCheckResult:
        self._require_valid_audio()
        # A server may stream one sentence at a time, so a pause may last as long as one takes.
        sentence_seconds = max(warm.response.elapsed_seconds for warm in self._warm_syntheses)
        ceiling_seconds = 2 * sentence_seconds + self._limits.max_stall_seconds
        first_stream = self._synthesizer.stream_text(prompts.PASSAGE)
        with _require_acceptance():
            self._streams = [first_stream, self._synthesizer.stream_text(prompts.PASSAGE)]
        shorter_pause, longer_pause = sorted(stream.longest_pause_seconds for stream in self._streams)
        reason = f"twice the {format_duration(sentence_seconds)} of a sentence, plus --max-stall"
        result = _check_time("the longest pause in a stream was", longer_pause, ceiling_seconds, reason)
        if shorter_pause <= ceiling_seconds < longer_pause < CONCLUSIVE_STALL_FACTOR * ceiling_seconds:
            return result._replace(verdict="noisy", message=f"{result.message}, in one of two streams")
        if result.verdict == "pass" and all(stream.response.has_content_length for stream in self._streams):
            return ServerCheckResult(
                "unsupported", "the server does not stream: it sends pcm when all of it is ready"
            )
        return result

    def _check_first_audio(self) -> ServerCheckResult:
        self._require_valid_audio()
        source = "a stream's" if self._streams else "a sentence's"
        syntheses = self._streams or self._warm_syntheses
        return _check_time(
            f"at best, {source} first audio came after",
            seconds=min(synthesis.audio_arrival_seconds[0] for synthesis in syntheses),
            ceiling_seconds=self._limits.max_first_audio_seconds,
            reason="--max-first-audio",
        )

    def _check_stream_against_whole(self) -> ServerCheckResult:
        self._require_valid_audio()
        if not self._streams:
            self._passages = [self._synthesizer.synthesize_text(prompts.PASSAGE)]  # for the word check
            return ServerCheckResult("unsupported", "the server returned no stream")
        with _require_acceptance():
            self._passages = [self._synthesizer.synthesize_text(prompts.PASSAGE) for _ in range(2)]
        whole, second_whole = (synthesis.waveform for synthesis in self._passages)
        stream, second_stream = (synthesis.waveform for synthesis in self._streams)
        # pcm declares no sample rate: choose the candidate that gives the closer duration.
        stream_rate = min(
            (whole.sample_rate, DEFAULT_PCM_SAMPLE_RATE),
            key=lambda rate: abs(len(stream.samples) / rate - whole.duration_seconds),
        )
        self._passages += [
            synthesis._replace(waveform=synthesis.waveform._replace(sample_rate=stream_rate))
            for synthesis in self._streams
        ]
        durations = (
            f"{len(stream.samples) / stream_rate:.2f} s streamed and {whole.duration_seconds:.2f} s whole"
        )

        is_resampled = stream_rate != whole.sample_rate
        if is_resampled or _find_mismatch(second_whole, whole) or _find_mismatch(second_stream, stream):
            duration_ratios = [
                len(waveform.samples) / stream_rate / whole.duration_seconds
                for waveform in (stream, second_stream)
            ]
            is_similar = any(1 / MAX_DURATION_RATIO < ratio < MAX_DURATION_RATIO for ratio in duration_ratios)
            reason = "it is resampled" if is_resampled else "the server samples (--extra can send a seed)"
            return ServerCheckResult(
                "pass" if is_similar else "wrong", f"{durations}; only lengths are compared, as {reason}"
            )
        if mismatch := _find_mismatch(stream, whole):
            return ServerCheckResult("wrong", f"the stream differs from the whole response: {mismatch}")
        message = f"{durations}, alike sample for sample"
        if stream_rate != DEFAULT_PCM_SAMPLE_RATE:
            message += f"; its pcm is at {stream_rate:,} Hz, where clients assume {DEFAULT_PCM_SAMPLE_RATE:,}"
        return ServerCheckResult("pass", message)

    def _check_dense_prompt(self) -> ServerCheckResult:
        self._require_valid_audio()
        synthesis = self._synthesizer.synthesize_text(
            prompts.DENSE_PROMPT, cost_factor=DENSE_PROMPT_COST_FACTOR
        )
        return self._check_audio_duration(synthesis, max_ratio=math.inf)

    def _check_long_prompt(self) -> ServerCheckResult:
        self._require_valid_audio()
        synthesis = self._synthesizer.synthesize_text(prompts.LONG_PROMPT)
        result = self._check_audio_duration(synthesis, max_ratio=MAX_LONG_DURATION_RATIO)
        if result.verdict != "pass":
            return result
        return result._replace(message=f"{result.message}; {self._word_checker.check_words([synthesis])}")

    def _check_audio_duration(self, synthesis: Synthesis, max_ratio: float) -> ServerCheckResult:
        """Compare the audio's duration with what the warm sentences' speaking rate predicts."""
        seconds_per_character = median(
            warm.waveform.duration_seconds / len(warm.text) for warm in self._warm_syntheses
        )
        expected_seconds = len(synthesis.text) * seconds_per_character
        actual_seconds = synthesis.waveform.duration_seconds
        ratio = actual_seconds / expected_seconds
        message = f"{len(synthesis.text):,} characters gave {format_duration(actual_seconds)} of audio"
        if 1 / MAX_LONG_DURATION_RATIO <= ratio <= max_ratio:
            elapsed_seconds = synthesis.response.elapsed_seconds
            return ServerCheckResult(
                "pass", f"{message} in {format_duration(elapsed_seconds)}", elapsed_seconds
            )
        diagnosis = "it is truncated" if ratio < 1 else "it is too long"
        return ServerCheckResult(
            "wrong",
            f"{message}; expected about {format_duration(expected_seconds)} for this voice: {diagnosis}",
        )

    def _check_liveness(self) -> ServerCheckResult:
        try:
            self._last_syntheses = self._synthesize_sentences(prompts.LAST_SENTENCES)
        except RequestError as error:
            if error.kind == "unreachable":
                return ServerCheckResult("crash", f"the server is no longer reachable: {error}")
            raise
        elapsed_seconds = self._last_syntheses[0].response.elapsed_seconds
        return ServerCheckResult("pass", "it still returns valid audio", elapsed_seconds)

    def _list_first_syntheses(self) -> list[Synthesis]:
        self._require_valid_audio()
        assert self._cold_synthesis is not None
        return [self._cold_synthesis, *self._warm_syntheses]

    def _check_slowdown(self) -> ServerCheckResult:
        early_factors = [synthesis.real_time_factor for synthesis in self._list_first_syntheses()]
        if not self._last_syntheses:
            raise MissingPrerequisiteError("it needs the responses of still_alive")
        fastest = min(self._last_syntheses, key=lambda last: last.real_time_factor)
        ceiling = compute_slowdown_ceiling(early_factors, fastest.waveform.duration_seconds)
        return _check_time(
            "at best, a final sentence took",
            fastest.response.elapsed_seconds,
            ceiling.seconds,
            ceiling.reason,
        )

    def _check_words(self) -> ServerCheckResult:
        syntheses = [*self._list_first_syntheses(), *self._passages, *self._last_syntheses]
        summary = self._word_checker.check_words(syntheses)
        return ServerCheckResult("pass", f"in {len(syntheses)} responses, {summary}")


def run_check(check: Callable[[], ServerCheckResult]) -> ServerCheckResult:
    """Call `check`, and convert a failed request or a missing prerequisite to its verdict."""
    try:
        return check()
    except RequestError as error:
        return ServerCheckResult(VERDICTS_BY_ERROR_KIND[error.kind], str(error))
    except (MissingPrerequisiteError, RecognizerUnavailableError) as error:
        return ServerCheckResult("not-run", str(error))


@contextmanager
def _require_acceptance() -> Iterator[None]:
    """Convert a declined request to a crash, for requests of a kind that the server has already served."""
    try:
        yield
    except RequestError as error:
        if VERDICTS_BY_ERROR_KIND[error.kind] == "unsupported":
            raise RequestError("crash", f"it rejects a kind of request that it served: {error}") from None
        raise


def _check_time(label: str, seconds: float, ceiling_seconds: float, reason: str) -> ServerCheckResult:
    message = f"{label} {format_duration(seconds)}, against {format_duration(ceiling_seconds)} ({reason})"
    return ServerCheckResult(
        "slow" if seconds > ceiling_seconds else "pass", message, seconds, ceiling_seconds
    )


def _find_mismatch(actual: Waveform, expected: Waveform) -> str:
    """Describe how `actual` differs from `expected`, or return an empty string.

    Gain is ignored, because a server can normalize a whole response but not a stream.
    """
    if len(actual.samples) != len(expected.samples):
        return f"expected {len(expected.samples):,} samples, got {len(actual.samples):,}"
    expected_rms = expected.samples.std()
    scaled_samples = actual.samples * (expected_rms / actual.samples.std())
    sigma = np.broadcast_to(STREAM_SIGMA * expected_rms, expected.samples.shape)
    return compare_values(scaled_samples, ExpectedValue(expected.samples, sigma), "audio").problem
