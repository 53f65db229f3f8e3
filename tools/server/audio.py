"""Decodes a response's audio, and detects defects that rule out speech."""

import io
import struct
from typing import NamedTuple

import numpy as np
import soundfile

from ttsconform.fixtures.ops.encoding import Array

DEFAULT_PCM_SAMPLE_RATE = 24_000
VALID_SAMPLE_RATES = range(8_000, 192_001)
SAMPLE_BYTES_BY_SUBTYPE = {"PCM_16": 2, "PCM_24": 3, "PCM_32": 4, "FLOAT": 4}
UNEXPECTED_FORMATS_BY_MAGIC = {b"ID3": "MP3", b"OggS": "Ogg", b"fLaC": "FLAC"}

RIFF_HEADER_BYTES = 12
CHUNK_HEADER = struct.Struct("<4sI")
MAX_WAV_CHUNK_COUNT = 64
MIN_PLACEHOLDER_SIZE_BYTES = 0x7FFF0000  # a streamed WAV declares a data size of at least this, or of 0

WINDOW_SECONDS = 0.02
SILENCE_THRESHOLD = 10 ** (-50 / 20)  # -50 dBFS
MAX_SILENCE_SECONDS = 5.0
MIN_AUDIBLE_FRACTION = 0.2
MAX_CLIPPED_FRACTION = 0.1
MIN_AUTOCORRELATION = 0.2  # at a lag of one sample


class Waveform(NamedTuple):
    """Decoded audio."""

    samples: Array  # mono, with a full scale of 1
    sample_rate: int
    data_offset: int = 0  # of the first sample in the response body, in bytes

    @property
    def duration_seconds(self) -> float:
        """The length of the audio."""
        return len(self.samples) / self.sample_rate


def decode_audio(body: bytes, response_format: str, pcm_sample_rate: int) -> Waveform:
    """Decode `body` as `response_format`: "wav", or "pcm" (16-bit mono at `pcm_sample_rate`).

    Raises `ValueError` with a message for the user if `body` is not valid in that format.
    """
    for magic, format_name in UNEXPECTED_FORMATS_BY_MAGIC.items():
        if body.startswith(magic):
            raise ValueError(f"the response is {format_name}, but {response_format} was requested")
    is_wav = body[:4] == b"RIFF" and body[8:12] == b"WAVE"
    if response_format == "pcm":
        if is_wav:
            raise ValueError("the pcm response has a WAV header, which a pcm player renders as a click")
        _check_frame_alignment(len(body), frame_bytes=2)
        return Waveform(np.frombuffer(body, "<i2") / np.float32(2**15), pcm_sample_rate)
    if not is_wav:
        raise ValueError(f"the response, of {len(body):,} bytes, is not a WAV file")
    return _decode_wav(body)


def _decode_wav(body: bytes) -> Waveform:
    data_offset, data_bytes = _locate_wav_data(body)
    # libsndfile reads a declared size of 0 as no samples, so replace a stream's placeholder by the real size.
    complete_wav = bytearray(body[: data_offset + data_bytes])
    CHUNK_HEADER.pack_into(complete_wav, data_offset - CHUNK_HEADER.size, b"data", data_bytes)
    try:
        with soundfile.SoundFile(io.BytesIO(complete_wav)) as file:
            sample_rate = file.samplerate
            if sample_rate not in VALID_SAMPLE_RATES or file.channels not in (1, 2):
                raise ValueError(f"the WAV header declares {file.channels} channels at {sample_rate:,} Hz")
            if file.subtype not in SAMPLE_BYTES_BY_SUBTYPE:
                raise ValueError(f"the WAV encoding is {file.subtype}; expected 16, 24 or 32-bit PCM or f32")
            _check_frame_alignment(data_bytes, SAMPLE_BYTES_BY_SUBTYPE[file.subtype] * file.channels)
            frames = file.read(dtype="float32", always_2d=True)
    except soundfile.LibsndfileError as error:
        raise ValueError(f"the WAV header is invalid: {error.error_string}") from None
    if not np.isfinite(frames).all():
        raise ValueError("the audio contains NaN or infinity")
    return Waveform(frames.clip(-1, 1).mean(axis=1), sample_rate, data_offset)


def _locate_wav_data(body: bytes) -> tuple[int, int]:
    """Return the offset and the size, in bytes, of the samples in `body`.

    soundfile gives neither, and accepts a truncated file silently.
    """
    offset = RIFF_HEADER_BYTES
    for _ in range(MAX_WAV_CHUNK_COUNT):
        if offset + CHUNK_HEADER.size > len(body):
            raise ValueError("the WAV header is truncated")
        chunk_id, declared_bytes = CHUNK_HEADER.unpack_from(body, offset)
        offset += CHUNK_HEADER.size
        if chunk_id == b"data":
            available_bytes = len(body) - offset
            if not 0 < declared_bytes < MIN_PLACEHOLDER_SIZE_BYTES:
                return offset, available_bytes
            if declared_bytes > available_bytes:
                raise ValueError(
                    f"the WAV is truncated: it has {available_bytes:,} of {declared_bytes:,} bytes"
                )
            return offset, declared_bytes
        offset += declared_bytes + declared_bytes % 2  # chunks are padded to an even size
    raise ValueError(f"the WAV has no data chunk among its first {MAX_WAV_CHUNK_COUNT} chunks")


def _check_frame_alignment(data_bytes: int, frame_bytes: int) -> None:
    if data_bytes % frame_bytes:
        raise ValueError("the audio ends in the middle of a sample")


def find_audio_defect(waveform: Waveform) -> str:
    """Return why `waveform` cannot be speech, or an empty string if it may be."""
    samples = waveform.samples
    window_length = round(WINDOW_SECONDS * waveform.sample_rate)
    window_count = len(samples) // window_length
    if not window_count:
        return f"the audio is empty: {len(samples)} samples"

    windows = samples[: window_count * window_length].reshape(window_count, window_length)
    is_audible = windows.std(axis=1) > SILENCE_THRESHOLD
    if is_audible.mean() < MIN_AUDIBLE_FRACTION:
        return (
            f"the audio is silence: {1 - is_audible.mean():.0%} of its "
            f"{waveform.duration_seconds:.1f} s is under -50 dBFS"
        )

    audible_times = np.flatnonzero(np.concatenate([[True], is_audible, [True]])) * WINDOW_SECONDS
    gaps = np.diff(audible_times)
    if gaps.max() > MAX_SILENCE_SECONDS:
        return f"the audio has {gaps.max():.1f} s of silence, from {audible_times[gaps.argmax()]:.1f} s on"

    clipped_fraction = np.mean(np.abs(samples) > 0.999)
    if clipped_fraction > MAX_CLIPPED_FRACTION:
        return f"the audio is clipped in {clipped_fraction:.0%} of its samples"

    centered = samples - samples.mean()
    if centered[1:] @ centered[:-1] < MIN_AUTOCORRELATION * (centered @ centered):
        return "the audio is noise, as from the wrong sample type or byte order"
    return ""
