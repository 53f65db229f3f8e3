"""`ttsconform check-server` against a local Piper server, healthy or with one injected fault."""

import socket
import struct
from base64 import b64encode

import numpy as np
import pytest
from helpers.cli_runner import run_cli_in_process
from helpers.server_checks import ShortInputHandler, get_failures
from helpers.speech_server import SpeechHandler, decode_pcm, encode_wav, run_speech_server

from ttsconform.fixtures.models.piper import SAMPLE_RATE
from ttsconform.tools.server import prompts

API_KEY = "sk-Zq81vXw04LmnB7tR"


def make_stalling_handler(seconds):
    class StallingHandler(ShortInputHandler):
        def stream_chunks(self, chunks):
            def generate_delayed_chunks():
                yield chunks[0]
                self.sleep(seconds)
                yield from chunks[1:]

            super().stream_chunks(generate_delayed_chunks())

    return StallingHandler


def test_paused_stream_is_slow(check_server):
    completed = check_server(make_stalling_handler(1.5), "--max-stall", 0.1)
    assert get_failures(completed) == {"stalls": "slow"}, completed.output


def test_stopped_stream_is_a_hang(check_server):
    completed = check_server(make_stalling_handler(600), "--timeout", 2)
    assert (completed.exit_status, get_failures(completed)) == (1, {"stalls": "hang"}), completed.output
    assert "the response stalled or never ended" in completed.output


def test_crash_on_the_long_prompt_also_fails_the_liveness_check(check_server):
    class CrashingHandler(SpeechHandler):
        def send_speech(self, text):
            if len(text) > 3000:
                self.stop_server()
            else:
                super().send_speech(text)

    completed = check_server(CrashingHandler)
    assert (completed.exit_status, get_failures(completed)) == (
        1,
        {"long_prompt": "crash", "still_alive": "crash"},
    ), completed.output


def test_slow_first_request_is_detected(check_server):
    class ColdHandler(ShortInputHandler):
        def send_speech(self, text):
            if len(self.server.requests) == 1:
                self.sleep(2)
            super().send_speech(text)

    completed = check_server(ColdHandler)
    assert (completed.exit_status, completed.get_verdicts(op="first_request"), get_failures(completed)) == (
        1,
        {"slow"},
        {},
    ), completed.output


def test_slowdown_after_the_first_requests_is_slow(check_server):
    class DegradingHandler(ShortInputHandler):
        def send_speech(self, text):
            if len(text) < 100:  # other requests do not affect the verdict
                audio_seconds = len(b"".join(self.synthesize_chunks(text))) / 2 / SAMPLE_RATE
                self.sleep(audio_seconds * (0.06 if len(self.server.requests) <= 2 else 0.9))
            super().send_speech(text)

    completed = check_server(DegradingHandler, "--max-rtf", 1)
    assert completed.get_verdicts(op="slowdown") == {"slow"}, completed.output
    assert get_failures(completed) == {}


@pytest.mark.parametrize("message", [b"CUDA error", b"bad request"])
def test_status_400_from_the_fifth_request_on_is_a_crash(check_server, message):
    class FailingHandler(SpeechHandler):
        def send_speech(self, text):
            if len(self.server.requests) >= 5:
                self.send_body(message, 400)
            else:
                super().send_speech(text)

    completed = check_server(FailingHandler)
    assert get_failures(completed)["still_alive"] == "crash", completed.output


def test_device_error_with_status_400_is_a_crash_even_if_the_server_recovers(check_server):
    class OutOfMemoryHandler(SpeechHandler):
        def send_speech(self, text):
            if text == prompts.LONG_PROMPT:
                self.send_body(b'{"error": "CUDA out of memory"}', 400)
            else:
                super().send_speech(text)

    assert get_failures(check_server(OutOfMemoryHandler)) == {"long_prompt": "crash"}


def test_latency_options_are_enforced(check_server):
    class SlowHandler(ShortInputHandler):
        def synthesize_chunks(self, text):
            self.sleep(0.1)
            return super().synthesize_chunks(text)

    completed = check_server(SlowHandler, "--max-rtf", 0.01, "--max-first-audio", 0.05)
    assert get_failures(completed) == {"real_time_factor": "slow", "first_audio": "slow"}


@pytest.mark.parametrize(
    ("build_body", "message"),
    [
        (lambda pcm: encode_wav(bytes(len(pcm))), "the audio is silence"),
        (lambda pcm: encode_wav(b""), "the audio is empty"),
        (lambda pcm: encode_wav(decode_pcm(pcm).byteswap().tobytes()), "the audio is noise"),
        (lambda pcm: encode_wav((np.sign(decode_pcm(pcm)) * 32767).tobytes()), "the audio is clipped"),
        (lambda pcm: encode_wav(pcm[:20_000]), "49 characters gave"),
        (lambda pcm: encode_wav(pcm)[:-100], "the WAV is truncated"),
        (lambda pcm: encode_wav(pcm)[:30], "the WAV header is truncated"),
        (lambda pcm: b"ID3" + pcm, "the response is MP3"),
        (lambda pcm: pcm, "is not a WAV file"),
    ],
)
def test_invalid_audio_is_wrong(check_server, build_body, message):
    class InvalidAudioHandler(SpeechHandler):
        def send_speech(self, text):
            self.send_body(build_body(b"".join(self.synthesize_chunks(text))))

    completed = check_server(InvalidAudioHandler)
    assert (completed.exit_status, completed.get_verdicts(op="valid_audio")) == (1, {"wrong"})
    assert "pass" not in completed.get_verdicts()
    assert message in completed.output


def test_click_at_a_chunk_boundary_is_wrong(check_server):
    class ClickingHandler(ShortInputHandler):
        def stream_chunks(self, chunks):
            super().stream_chunks([chunks[0], b"\0\x40" + chunks[1][2:], *chunks[2:]])

    assert get_failures(check_server(ClickingHandler)) == {"stream_vs_whole": "wrong"}


def test_truncated_long_prompt_is_wrong(check_server):
    class TruncatingHandler(SpeechHandler):
        def synthesize_chunks(self, text):
            return super().synthesize_chunks(text)[:20]

    completed = check_server(TruncatingHandler)
    assert get_failures(completed) == {"long_prompt": "wrong"}
    assert "it is truncated" in completed.output


def test_nondeterministic_server_with_streamed_float_wav_passes(check_server):
    class SamplingHandler(ShortInputHandler):
        def synthesize_chunks(self, text):
            return [bytes(200 * len(self.server.requests)), *super().synthesize_chunks(text)]

        def send_body(self, body, status=200):
            if status != 200:
                return super().send_body(body, status)
            format_chunk = struct.pack("<IHHIIHH", 16, 3, 1, 22_050, 88_200, 4, 32)
            header = b"RIFF\xff\xff\xff\x7fWAVEfmt " + format_chunk + b"data\xff\xff\xff\x7f"
            return self.stream_chunks([header, (decode_pcm(body[44:]) / 2**15).astype("<f4").tobytes()])

    completed = check_server(SamplingHandler)
    assert (get_failures(completed), completed.get_verdicts(op="stream_vs_whole")) == ({}, {"pass"})
    assert "only lengths are compared" in completed.output


def test_declined_features_are_unsupported(check_server):
    class NonStreamingHandler(ShortInputHandler):
        def stream_chunks(self, chunks):
            self.send_body(b"".join(chunks))

    declined = {
        result["op"] for result in check_server(NonStreamingHandler).get_results(verdict="unsupported")
    }
    assert declined == {"stalls", "dense_prompt", "long_prompt"}


@pytest.mark.parametrize("status", [401, 500])
def test_api_key_is_sent_and_redacted(tmp_path, monkeypatch, status):
    encoded = b64encode(f"Bearer {API_KEY}".encode()).decode()

    class EchoingHandler(SpeechHandler):
        def send_speech(self, _):
            self.send_body(f"bad key {API_KEY}, or {API_KEY[:9]}***, or {encoded}".encode(), status)

    monkeypatch.setenv("TTSCONFORM_API_KEY", API_KEY)
    with run_speech_server(EchoingHandler) as server:
        completed = run_cli_in_process(tmp_path, "check-server", f"{server.url}/v1?key={API_KEY}")
    assert server.requests[0][1]["Authorization"] == f"Bearer {API_KEY}"
    assert completed.exit_status == (2 if status == 401 else 1)
    assert "bad key (key)" in completed.output
    written = "".join(path.read_text("utf-8") for path in (tmp_path / "ttsconform-results").iterdir())
    assert not [
        fragment
        for fragment in (API_KEY[3:9], API_KEY[-6:], encoded[12:20])
        if fragment in completed.output + written
    ]


def test_redirects_and_proxies_are_not_used(check_server, monkeypatch):
    class RedirectingHandler(SpeechHandler):
        def send_speech(self, _):
            self.send_body(b"", 307, Location=other.url)

    with run_speech_server() as other:
        for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
            monkeypatch.setenv(name, other.url)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        completed = check_server(RedirectingHandler)
    assert (completed.exit_status, other.requests) == (2, [])
    assert "a redirect, which is not followed" in completed.output


@pytest.mark.parametrize(
    ("url", "argv", "message"),
    [
        ("http://{}", [], "cannot connect"),
        ("{}", [], "give the server's URL"),
        ("http://me:secret@{}", [], "put the key in TTSCONFORM_API_KEY"),
        ("http://{}", ["--extra", "[1]"], "--extra is not a JSON object"),
    ],
)
def test_invalid_usage_exits_with_a_specific_message(tmp_path, url, argv, message):
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        completed = run_cli_in_process(
            tmp_path, "check-server", url.format(f"127.0.0.1:{unlistening_socket.getsockname()[1]}"), *argv
        )
    assert completed.exit_status == 2
    assert message in completed.output
    assert "secret" not in completed.output
