"""Decodes the server-sent events of a speech endpoint (`stream_format: "sse"`)."""

from collections.abc import Iterable, Iterator

import msgspec

AUDIO_EVENT_TYPE = "speech.audio.delta"
END_MARKER = b"[DONE]"
BYTE_ORDER_MARK = b"\xef\xbb\xbf"


class InvalidEventError(Exception):
    """An event's data is not a JSON object, or its audio is not base64."""


class ErrorEventError(Exception):
    """The server reported a failure in an event, after it had sent status 200."""


class _Event(msgspec.Struct):
    type: str = AUDIO_EVENT_TYPE  # some servers give the type only in the `event` field
    audio: bytes = b""  # base64 in JSON
    error: object = None


def decode_audio_events(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield the audio of each event in `chunks` as soon as the event is complete."""
    for data in _split_events(chunks):
        if data == END_MARKER:
            continue
        try:
            event = msgspec.json.decode(data, type=_Event)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise InvalidEventError(str(error)) from None
        if event.error or event.type.endswith("error"):
            raise ErrorEventError(data.decode(errors="replace"))
        if event.type == AUDIO_EVENT_TYPE and event.audio:
            yield event.audio


def _split_events(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield each event's data. Comments, other fields and an unterminated last event are discarded."""
    data_lines: list[bytes] = []
    for line in _split_lines(chunks):
        field_name, _, value = line.removeprefix(BYTE_ORDER_MARK).partition(b":")
        if field_name == b"data":
            data_lines.append(value)
        elif not line:
            if data := b"\n".join(data_lines).strip():
                yield data
            data_lines.clear()


def _split_lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield the lines of `chunks` that end in LF or CRLF, without the terminator."""
    line = bytearray()
    for chunk in chunks:
        *terminated_parts, remainder = chunk.split(b"\n")
        for part in terminated_parts:
            line += part
            yield bytes(line).removesuffix(b"\r")
            line.clear()
        line += remainder
