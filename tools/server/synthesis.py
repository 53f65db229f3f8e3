"""Requests speech, and decodes and validates the response."""

from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

from ttsconform.suites.results.formatting import format_duration
from ttsconform.tools.server.audio import DEFAULT_PCM_SAMPLE_RATE, Waveform, decode_audio, find_audio_defect
from ttsconform.tools.server.client import RequestError, Response, SpeechClient

MIN_CHARACTERS_PER_SECOND = 4
MAX_CHARACTERS_PER_SECOND = 40  # English is spoken at about 15
TIMEOUT_SAFETY_FACTOR = 3  # multiplies a text's predicted synthesis time, which is added to the timeout
MAX_EXTRA_TIMEOUT_SECONDS = 900.0


class Synthesis(NamedTuple):
    """A request's text, and the valid audio that the server returned for it."""

    text: str
    response_format: str
    response: Response
    waveform: Waveform

    @property
    def real_time_factor(self) -> float:
        """Seconds of request time per second of audio."""
        return self.response.elapsed_seconds / self.waveform.duration_seconds

    @property
    def audio_arrival_seconds(self) -> list[float]:
        """The times at which samples arrived. A chunk that holds only the header does not count."""
        return [
            arrival.elapsed_seconds
            for arrival in self.response.arrivals
            if arrival.total_bytes > self.waveform.data_offset
        ]

    @property
    def longest_pause_seconds(self) -> float:
        """The longest wait between the first samples and the end of the response."""
        times = [*self.audio_arrival_seconds, self.response.elapsed_seconds]
        return max(later - earlier for earlier, later in pairwise(times))


class Synthesizer:
    """Sends the requests of one run. `request_fields` are sent with each, and override the stream fields."""

    def __init__(
        self,
        client: SpeechClient,
        request_fields: Mapping[str, object],
        stream_format: str,
        timeout_seconds: float,
    ) -> None:
        self.display_url = client.display_url
        self.seconds_per_character = 0.0  # the server's measured speed, which extends the timeout
        self._client = client
        self._request_fields = request_fields
        # Servers differ in which of the two fields enables streaming.
        self._stream_fields: dict[str, object] = {"stream": True, "stream_format": stream_format}
        self._timeout_seconds = timeout_seconds
        self._wav_sample_rate = DEFAULT_PCM_SAMPLE_RATE

    def synthesize_text(self, text: str, cost_factor: int = 1) -> Synthesis:
        """Request `text` as a WAV file, and raise `RequestError` unless the response may be speech.

        `cost_factor` is the synthesis time of one character of `text`, relative to one of prose.
        """
        synthesis = self._request_speech(text, "wav", cost_factor)
        self._wav_sample_rate = synthesis.waveform.sample_rate
        return synthesis

    def synthesize_sentence(self, text: str) -> Synthesis:
        """Request `text` as a WAV file, and also require a plausible speaking rate."""
        synthesis = self.synthesize_text(text)
        check_speaking_rate(synthesis)
        return synthesis

    def stream_text(self, text: str) -> Synthesis:
        """Request `text` as a pcm stream. If the stream fields are declined, omit them from then on."""
        try:
            return self._request_speech(text, "pcm")
        except RequestError as error:
            if error.kind != "declined" or not self._stream_fields:
                raise
        self._stream_fields = {}
        return self._request_speech(text, "pcm")

    def _request_speech(self, text: str, response_format: str, cost_factor: int = 1) -> Synthesis:
        predicted_seconds = cost_factor * self.seconds_per_character * len(text)
        extra_timeout_seconds = min(TIMEOUT_SAFETY_FACTOR * predicted_seconds, MAX_EXTRA_TIMEOUT_SECONDS)
        stream_fields = self._stream_fields if response_format == "pcm" else {}
        fields = {**stream_fields, **self._request_fields, "input": text, "response_format": response_format}
        response = self._client.post_request(fields, self._timeout_seconds + extra_timeout_seconds)
        try:
            waveform = decode_audio(bytes(response.body), response_format, self._wav_sample_rate)
        except ValueError as error:
            raise RequestError("wrong", str(error)) from None
        if defect := find_audio_defect(waveform):
            raise RequestError("wrong", defect)
        return Synthesis(text, response_format, response, waveform)


def check_speaking_rate(synthesis: Synthesis) -> None:
    """Raise `RequestError` if the audio of `synthesis` is too short or too long for its text."""
    character_count = len(synthesis.text)
    audio_seconds = synthesis.waveform.duration_seconds
    if not MIN_CHARACTERS_PER_SECOND <= character_count / audio_seconds <= MAX_CHARACTERS_PER_SECOND:
        raise RequestError(
            "wrong", f"{character_count} characters gave {format_duration(audio_seconds)} of audio"
        )
