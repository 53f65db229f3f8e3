"""Transcribes speech with a CTC model from `transformers`.

A CTC model labels each frame and has no language model. An autoregressive one, such as Whisper,
omits noise and loops from its transcript and completes truncated words, which hides those faults.
"""

from collections.abc import Iterator

import numpy as np
import torch
from scipy.signal import resample_poly
from transformers import Wav2Vec2ForCTC, Wav2Vec2Processor
from transformers.utils import logging

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.suites.checks.transcript_check import Transcript
from ttsconform.tools.server.audio import Waveform

MIN_SEGMENT_SECONDS = 4
MAX_SEGMENT_SECONDS = 15  # bounds the quadratic cost of attention
PAUSE_WINDOW_SECONDS = 0.2  # longer than the closure of a plosive


class SpeechRecognizer:
    """The wav2vec 2.0 model in `checkpoint`, a hub name or a directory. It runs on the CPU."""

    def __init__(self, checkpoint: str) -> None:
        logging.set_verbosity_error()  # type: ignore[no-untyped-call]
        logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        self._processor = Wav2Vec2Processor.from_pretrained(checkpoint)
        self._model = Wav2Vec2ForCTC.from_pretrained(checkpoint, use_safetensors=True, dtype=torch.float32)
        self._sample_rate: int = self._processor.feature_extractor.sampling_rate

    def transcribe_waveform(self, waveform: Waveform) -> Transcript:
        """Return the transcript of `waveform`, which may have any duration."""
        texts = []
        letter_start_seconds: list[float] = []
        start_seconds = 0.0
        for segment in _split_at_pauses(waveform):
            transcript = self.transcribe_segment(segment)
            texts.append(transcript.text)
            letter_start_seconds += [start_seconds + seconds for seconds in transcript.letter_start_seconds]
            start_seconds += segment.duration_seconds
        return Transcript(" ".join(texts), letter_start_seconds)

    def transcribe_segment(self, segment: Waveform) -> Transcript:
        """Return the transcript of `segment` from one forward pass."""
        samples = resample_poly(segment.samples, self._sample_rate, segment.sample_rate)
        inputs = self._processor.feature_extractor(
            samples, sampling_rate=self._sample_rate, return_tensors="pt"
        )
        with torch.inference_mode():
            token_ids = self._model(**inputs).logits[0].argmax(dim=-1)
        decoded = self._processor.tokenizer.decode(token_ids, output_char_offsets=True)
        frame_seconds = segment.duration_seconds / len(token_ids)
        start_frames = [offset["start_offset"] for offset in decoded.char_offsets if offset["char"].isalpha()]
        return Transcript(decoded.text.lower(), [frame * frame_seconds for frame in start_frames])


def _split_at_pauses(waveform: Waveform) -> Iterator[Waveform]:
    """Yield consecutive segments of `waveform`, each ending at the lowest energy in its allowed range."""
    samples, sample_rate, _ = waveform
    min_length = MIN_SEGMENT_SECONDS * sample_rate
    max_length = MAX_SEGMENT_SECONDS * sample_rate
    window_length = round(PAUSE_WINDOW_SECONDS * sample_rate)
    while len(samples) > max_length:
        candidates = samples[min_length : min(max_length, len(samples) - min_length)]
        end_index = min_length + _find_pause_index(candidates, window_length)
        yield Waveform(samples[:end_index], sample_rate)
        samples = samples[end_index:]
    yield Waveform(samples, sample_rate)


def _find_pause_index(samples: Array, window_length: int) -> int:
    """Return the index of the center of the window of `samples` with the lowest energy."""
    cumulative_energy = np.cumsum(np.square(samples, dtype=np.float64))
    window_energy = cumulative_energy[window_length:] - cumulative_energy[:-window_length]
    return int(window_energy.argmin()) + window_length // 2
