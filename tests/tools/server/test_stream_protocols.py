"""`ttsconform check-server` against emulations of the ways in which servers provide streams."""

import json
from base64 import b64encode

import pytest
from helpers.server_checks import ShortInputHandler, get_failures
from hypothesis import given, settings
from hypothesis import strategies as st

from ttsconform.tools.server.event_stream import decode_audio_events

DONE_EVENTS = b'data: {"type": "speech.audio.done", "usage": {}}\n\ndata: [DONE]\n\n'


def encode_audio_event(audio, newline="\n"):
    data = json.dumps({"type": "speech.audio.delta", "audio": b64encode(audio).decode()})
    return newline.join([": comment", "event: speech.audio.delta", f"data: {data}", "", ""]).encode()


def get_stream_verdicts(completed):
    return completed.get_verdicts(op="stalls") | completed.get_verdicts(op="stream_vs_whole")


class EventStreamHandler(ShortInputHandler):
    """Streams only as server-sent events."""

    stream_content_type = "text/event-stream; charset=utf-8"

    def stream_chunks(self, chunks):
        super().stream_chunks(self.generate_events(chunks))

    def generate_events(self, chunks):
        yield from map(encode_audio_event, chunks)
        yield DONE_EVENTS


@pytest.mark.parametrize(("field_name", "value"), [("stream", True), ("stream_format", "audio")])
def test_server_that_streams_only_on_request_is_tested_by_default(check_server, field_name, value):
    class OptInHandler(ShortInputHandler):
        def send_speech(self, text):
            if field_name in self.fields and self.fields["response_format"] != "pcm":
                return self.send_body(b"streaming supports only pcm", 500)
            if self.fields.get(field_name) != value:
                self.fields["response_format"] = "wav"
            return super().send_speech(text)

    completed = check_server(OptInHandler)
    assert (get_failures(completed), get_stream_verdicts(completed)) == ({}, {"pass"}), completed.output


def test_server_that_rejects_unknown_fields_is_still_streamed(check_server):
    class StrictHandler(ShortInputHandler):
        def send_speech(self, text):
            if "stream" in self.fields:
                return self.send_body(b"extra inputs are not permitted", 422)
            return super().send_speech(text)

    completed = check_server(StrictHandler)
    assert (get_failures(completed), get_stream_verdicts(completed)) == ({}, {"pass"}), completed.output


def test_model_that_is_not_configured_to_stream_is_unsupported(check_server):
    class OfflineModelHandler(ShortInputHandler):
        def stream_chunks(self, _):
            self.send_body(b"speech streaming requires a model configured with mode=streaming", 500)

    completed = check_server(OfflineModelHandler)
    assert (get_failures(completed), get_stream_verdicts(completed)) == ({}, {"unsupported"})


def test_unknown_model_with_status_500_is_a_usage_error(check_server):
    class UnknownModelHandler(ShortInputHandler):
        def send_speech(self, _):
            self.send_body(b'{"error": {"message": "unknown model id: tts-1"}}', 500)

    completed = check_server(UnknownModelHandler)
    assert completed.exit_status == 2
    assert "--model" in completed.output


@pytest.mark.parametrize(("argv", "stream_format"), [([], "audio"), (["--stream-format", "sse"], "sse")])
def test_server_sent_events_are_read(check_server, argv, stream_format):
    requested_formats = set()

    class RecordingHandler(EventStreamHandler):
        def stream_chunks(self, chunks):
            requested_formats.add(self.fields["stream_format"])
            super().stream_chunks(chunks)

    completed = check_server(RecordingHandler, *argv)
    assert (get_failures(completed), get_stream_verdicts(completed)) == ({}, {"pass"}), completed.output
    assert "alike sample for sample" in completed.output
    assert requested_formats == {stream_format}


def test_keep_alive_events_do_not_count_as_audio(check_server):
    class KeepAliveHandler(EventStreamHandler):
        def generate_events(self, chunks):
            yield b': keep-alive\n\ndata: {"type": "ping"}\n\n'
            self.sleep(0.4)
            yield from super().generate_events(chunks)

    assert get_failures(check_server(KeepAliveHandler, "--max-first-audio", 0.3)) == {"first_audio": "slow"}


@pytest.mark.parametrize(
    ("data", "verdict", "message"),
    [
        (b'{"type": "error", "error": {"message": "decoder failed"}}', "crash", "decoder failed"),
        (b'{"type": "speech.audio.delta", "audio": "*"}', "wrong", "invalid event"),
        (b"[1]", "wrong", "invalid event"),
        (b'{"type": "\xff"}', "wrong", "invalid event"),
    ],
)
def test_error_or_invalid_event_fails(check_server, data, verdict, message):
    class FailingHandler(EventStreamHandler):
        def generate_events(self, chunks):
            return [encode_audio_event(chunks[0]), b"data: %b\n\n" % data]

    completed = check_server(FailingHandler)
    assert get_failures(completed) == {"stalls": verdict}
    assert message in completed.output


@settings(derandomize=True, deadline=None)
@given(st.lists(st.binary(min_size=1)), st.sampled_from(["\n", "\r\n"]), st.integers(1, 200))
def test_decoded_audio_is_independent_of_chunk_boundaries(audio_chunks, newline, chunk_size):
    body = b"".join(encode_audio_event(audio, newline) for audio in audio_chunks) + DONE_EVENTS
    chunks = [body[start : start + chunk_size] for start in range(0, len(body), chunk_size)]
    assert list(decode_audio_events(chunks)) == audio_chunks
