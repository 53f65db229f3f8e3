"""Sends one HTTP request, bounded in time and size. `http.client` follows no redirect and uses no proxy."""

import http.client
import re
import socket
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from threading import Timer
from time import perf_counter
from typing import Literal, NamedTuple
from urllib.parse import urlsplit

import msgspec

from ttsconform.fixtures.errors import InputError
from ttsconform.suites.results.formatting import format_duration
from ttsconform.tools.server.api_key import API_KEY_VARIABLE, ApiKey
from ttsconform.tools.server.event_stream import ErrorEventError, InvalidEventError, decode_audio_events

SPEECH_PATH = "/v1/audio/speech"
MAX_RESPONSE_BYTES = 128 * 2**20
MAX_ERROR_BODY_BYTES = 4096
MAX_QUOTE_LENGTH = 300  # characters of the server's text in one message
READ_SIZE_BYTES = 2**16
ARRIVAL_RESOLUTION_SECONDS = 0.005  # chunks that arrive within this interval are recorded as one
UNSUPPORTED_STATUSES = (400, 413, 415, 422, 501)  # the server explicitly declines this input or format
EVENT_STREAM_TYPE = "text/event-stream"

type RequestErrorKind = Literal[
    "unreachable", "declined", "streaming-disabled", "refused", "crash", "hang", "wrong"
]

# Some servers use one status for every error, so these patterns in the body take precedence over the status.
ERROR_KINDS_BY_PATTERN: dict[str, RequestErrorKind] = {
    r"\b(cuda|hip) error|out of (device )?memory|device ?lost|ggml_assert": "crash",
    r"requires a model configured with mode=streaming": "streaming-disabled",  # audio.cpp, status 500
    r"unknown model": "refused",  # audio.cpp, status 500
}


class RequestError(Exception):
    """A request that returned no usable audio."""

    def __init__(self, kind: RequestErrorKind, message: str) -> None:
        super().__init__(message)
        self.kind = kind


class ChunkArrival(NamedTuple):
    """The progress of a response body at one time."""

    elapsed_seconds: float
    total_bytes: int


@dataclass
class Response:
    """A response body, and when its parts arrived."""

    body: bytearray = field(default_factory=bytearray)
    arrivals: list[ChunkArrival] = field(default_factory=list)
    elapsed_seconds: float = 0.0
    has_content_length: bool = False  # if so, the body was complete before the server sent it

    def append_chunk(self, chunk: bytes, elapsed_seconds: float) -> None:
        """Append `chunk`, which arrived `elapsed_seconds` after the request began."""
        self.body += chunk
        if self.arrivals and elapsed_seconds - self.arrivals[-1].elapsed_seconds < ARRIVAL_RESOLUTION_SECONDS:
            elapsed_seconds = self.arrivals.pop().elapsed_seconds
        self.arrivals.append(ChunkArrival(elapsed_seconds, len(self.body)))


class SpeechClient:
    """A client of the speech endpoint at `url`: a server, its `/v1`, or the full path."""

    def __init__(self, url: str, api_key: ApiKey) -> None:
        try:
            parts = urlsplit(url)
            port = parts.port
            host = parts.hostname
        except ValueError:
            host = None
        is_printable_ascii = all("!" <= character <= "~" for character in url)
        if not host or parts.scheme not in ("http", "https") or not is_printable_ascii:
            raise InputError(f"give the server's URL in ASCII, as in http://127.0.0.1:8000{SPEECH_PATH}")
        if "@" in parts.netloc:
            raise InputError(f"the URL contains a user name or password: put the key in {API_KEY_VARIABLE}")
        path = _complete_path(parts.path)
        self.display_url = f"{parts.scheme}://{parts.netloc}{path}"  # omits the query, which may be secret
        self._request_target = f"{path}?{parts.query}" if parts.query else path
        self._connection_type = (
            http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        )
        self._host = host
        self._port = port or self._connection_type.default_port
        self._api_key = api_key

    def post_request(self, fields: Mapping[str, object], timeout_seconds: float) -> Response:
        """Post `fields` as JSON, and read the whole response within `timeout_seconds`.

        Server-sent events are decoded to the audio that they contain.
        Raises `RequestError` unless the response is complete, has status 200 and is no other text.
        """
        response = Response()
        start_time = perf_counter()
        connection_error = ""
        with closing(self._connection_type(self._host, self._port, timeout=timeout_seconds)) as connection:
            try:
                connection.connect()
            except (OSError, UnicodeError) as error:
                raise RequestError("unreachable", f"cannot connect: {self._quote_text(str(error))}") from None
            # The socket's timeout applies to each read, so it would not stop a slow, endless response.
            timer = Timer(
                timeout_seconds - (perf_counter() - start_time), _shut_down_socket, [connection.sock]
            )
            timer.start()
            try:
                self._send_request(connection, fields)
                self._read_response(connection, response, start_time)
            except (OSError, http.client.HTTPException, ValueError) as error:
                connection_error = f"{type(error).__name__}: {self._quote_text(str(error))}"
            finally:
                timer.cancel()
        response.elapsed_seconds = perf_counter() - start_time
        if response.elapsed_seconds >= timeout_seconds * 0.99:  # some systems' timers fire slightly early
            raise RequestError("hang", _describe_timeout(response, timeout_seconds))
        if connection_error:
            raise RequestError(
                "crash", f"the connection broke after {len(response.body):,} bytes ({connection_error})"
            )
        return response

    def _send_request(self, connection: http.client.HTTPConnection, fields: Mapping[str, object]) -> None:
        headers = {"Content-Type": "application/json", "User-Agent": "ttsconform", **self._api_key.headers}
        connection.request("POST", self._request_target, msgspec.json.encode(fields), headers)

    def _read_response(
        self, connection: http.client.HTTPConnection, response: Response, start_time: float
    ) -> None:
        """Read into `response`, which keeps the partial body if this raises."""
        with connection.getresponse() as http_response:
            self._check_headers(http_response)
            response.has_content_length = http_response.length is not None
            chunks = _read_chunks(http_response)
            if http_response.headers.get_content_type() == EVENT_STREAM_TYPE:
                chunks = decode_audio_events(chunks)
            try:
                for chunk in chunks:
                    response.append_chunk(chunk, perf_counter() - start_time)
            except ErrorEventError as error:
                message = f"the event stream reported an error: {self._quote_text(str(error))}"
                raise RequestError("crash", message) from None
            except InvalidEventError as error:
                message = f"the event stream has an invalid event: {self._quote_text(str(error))}"
                raise RequestError("wrong", message) from None

    def _check_headers(self, http_response: http.client.HTTPResponse) -> None:
        """Raise `RequestError` unless the status and the content type allow audio."""
        status = http_response.status
        if 300 <= status < 400:
            raise RequestError("refused", f"status {status}, a redirect, which is not followed")
        is_text = http_response.getheader("Content-Type", "").startswith(("text/", "application/json"))
        if status == 200 and (not is_text or http_response.headers.get_content_type() == EVENT_STREAM_TYPE):
            return
        body = http_response.read(MAX_ERROR_BODY_BYTES).decode(errors="replace")
        text = self._quote_text(body)
        if status == 200:
            raise RequestError("wrong", f"the response is text, not audio: {text}")
        raise RequestError(_classify_error(status, body), f"status {status}: {text}")

    def _quote_text(self, text: str) -> str:
        """Return `text` as one short line, with the API key redacted."""
        return " ".join(self._api_key.redact_text(text).split())[:MAX_QUOTE_LENGTH]


def _complete_path(path: str) -> str:
    """Return the endpoint's path, given a URL's `path` that may be empty or end in `/v1`."""
    stripped_path = path.rstrip("/")
    if not stripped_path or stripped_path.endswith("/v1"):
        return stripped_path.removesuffix("/v1") + SPEECH_PATH
    return path


def _read_chunks(http_response: http.client.HTTPResponse) -> Iterator[bytes]:
    """Yield the parts of the body as they arrive, up to `MAX_RESPONSE_BYTES`."""
    total_bytes = 0
    while chunk := http_response.read1(READ_SIZE_BYTES):
        total_bytes += len(chunk)
        if total_bytes > MAX_RESPONSE_BYTES:
            raise RequestError("wrong", f"the response is over {MAX_RESPONSE_BYTES // 2**20} MiB")
        yield chunk
    if http_response.length:  # the bytes of Content-Length that are still unread
        raise http.client.IncompleteRead(b"", http_response.length)


def _classify_error(status: int, body: str) -> RequestErrorKind:
    for pattern, kind in ERROR_KINDS_BY_PATTERN.items():
        if re.search(pattern, body, re.IGNORECASE):
            return kind
    if status in UNSUPPORTED_STATUSES:
        return "declined"
    return "crash" if status >= 500 else "refused"


def _describe_timeout(response: Response, timeout_seconds: float) -> str:
    timeout_text = f"timed out after {format_duration(timeout_seconds)}"
    if not response.body:
        return f"no audio arrived; {timeout_text}"
    last_arrival = format_duration(response.arrivals[-1].elapsed_seconds)
    progress = f"{len(response.body):,} bytes arrived, the last at {last_arrival}"
    return f"the response stalled or never ended: {progress}; {timeout_text}"


def _shut_down_socket(connection: socket.socket) -> None:
    # The base class's method leaves the TLS state intact, which another thread is reading.
    with suppress(OSError):
        socket.socket.shutdown(connection, socket.SHUT_RDWR)
