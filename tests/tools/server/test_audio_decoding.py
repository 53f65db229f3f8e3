"""WAV decoding: encodings, the placeholder sizes of a stream, and malformed headers."""

import io
import struct

import numpy as np
import pytest
import soundfile

from ttsconform.tools.server.audio import decode_audio

SAMPLE_RATE = 22_050
SIGNAL = 0.5 * np.sin(np.arange(1000) / 10)


def encode_wav(samples=SIGNAL, sample_rate=SAMPLE_RATE, subtype="PCM_16", container="WAV"):
    file = io.BytesIO()
    soundfile.write(file, samples, sample_rate, subtype, format=container)
    return file.getvalue()


def set_declared_sizes(wav, size_bytes):
    patched = bytearray(wav)
    struct.pack_into("<I", patched, 4, size_bytes)
    struct.pack_into("<I", patched, wav.index(b"data") + 4, size_bytes)
    return bytes(patched)


def decode_wav(body):
    return decode_audio(body, "wav", pcm_sample_rate=24_000)


@pytest.mark.parametrize("container", ["WAV", "WAVEX"])
@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24", "PCM_32", "FLOAT"])
@pytest.mark.parametrize("placeholder_size", [None, 0, 0x7FFF0000, 0x7FFFFFFF, 0xFFFFFFFF])
def test_complete_and_streamed_wav_decode_to_the_same_samples(container, subtype, placeholder_size):
    body = encode_wav(subtype=subtype, container=container)
    if placeholder_size is not None:
        body = set_declared_sizes(body, placeholder_size)
    waveform = decode_wav(body)
    assert waveform.sample_rate == SAMPLE_RATE
    assert waveform.data_offset == body.index(b"data") + 8
    np.testing.assert_allclose(waveform.samples, SIGNAL, atol=2**-14)


def test_stereo_is_averaged_and_trailing_chunks_are_ignored():
    body = encode_wav(np.stack([SIGNAL, np.zeros_like(SIGNAL)], axis=1)) + b"LIST\4\0\0\0INFO"
    np.testing.assert_allclose(decode_wav(body).samples, SIGNAL / 2, atol=2**-14)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        pytest.param(encode_wav(subtype="PCM_U8"), "encoding is PCM_U8", id="8-bit"),
        pytest.param(encode_wav(sample_rate=4000), "1 channels at 4,000 Hz", id="sample-rate"),
        pytest.param(encode_wav(np.zeros((10, 3))), "3 channels", id="channels"),
        pytest.param(encode_wav(np.full(10, np.nan), subtype="FLOAT"), "NaN", id="nan"),
        pytest.param(set_declared_sizes(encode_wav(), 0)[:-1], "middle of a sample", id="partial-sample"),
        pytest.param(encode_wav().replace(b"fmt ", b"junk"), "header is invalid", id="no-format-chunk"),
    ],
)
def test_invalid_wav_raises_a_specific_error(body, message):
    with pytest.raises(ValueError, match=message):
        decode_wav(body)
