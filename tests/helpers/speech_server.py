"""A local `/v1/audio/speech` server with a published Piper voice. Tests subclass it to inject faults."""

import io
import json
import re
import socket
import wave
from contextlib import contextmanager, suppress
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Event, Thread

import numpy as np
import onnxruntime
import piper_tts

from ttsconform.fixtures.models.piper import HUB_NAME, SAMPLE_RATE, find_voice
from ttsconform.tools.server import prompts

SYNTHESIS_CONFIG = piper_tts.SynthesisConfig(noise_scale=0, noise_w_scale=0)  # deterministic
SENTENCE_PAUSE = bytes(2 * (SAMPLE_RATE // 4))


@cache
def _load_voice():
    path = find_voice(HUB_NAME)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    config = piper_tts.PiperConfig.from_dict(json.loads(Path(f"{path}.json").read_bytes()))
    return piper_tts.PiperVoice(onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"]), config)


@cache
def _synthesize_sentence(sentence):
    chunks = _load_voice().synthesize(sentence, SYNTHESIS_CONFIG)
    return b"".join(chunk.audio_int16_bytes for chunk in chunks) + SENTENCE_PAUSE


def synthesize_sentences(text):
    """Return the 16-bit PCM of `text`, in one chunk for each sentence."""
    return [_synthesize_sentence(sentence) for sentence in re.split(r"(?<=\.) ", text)]


def decode_pcm(pcm):
    """Return the 16-bit samples of `pcm`."""
    return np.frombuffer(pcm, "<i2")


def encode_wav(pcm):
    """Wrap 16-bit mono `pcm` in a WAV file."""
    with io.BytesIO() as file:
        with wave.open(file, "wb") as writer:
            writer.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
            writer.writeframes(pcm)
        return file.getvalue()


class SpeechHandler(BaseHTTPRequestHandler):
    """A correct server: it streams `pcm`, and sends any other format as one WAV file."""

    protocol_version = "HTTP/1.1"
    stream_content_type = "audio/pcm"

    def do_POST(self):
        self.fields = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.path, self.headers, self.fields))
        self.close_connection = True
        with suppress(ConnectionError):
            self.send_speech(self.fields["input"])

    def send_speech(self, text):
        if self.fields["response_format"] == "pcm":
            self.stream_chunks(self.synthesize_chunks(text))
        else:
            self.send_body(encode_wav(b"".join(self.synthesize_chunks(text))))

    def synthesize_chunks(self, text):
        if text == prompts.DENSE_PROMPT:  # only its duration is checked, and cached audio is cheaper
            return synthesize_sentences(prompts.PASSAGE) * 2
        return synthesize_sentences(text)

    def send_body(self, body, status=200, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)

    def stream_chunks(self, chunks):
        self.send_response(200)
        self.send_header("Content-Type", self.stream_content_type)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for chunk in chunks:
            self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
        self.wfile.write(b"0\r\n\r\n")

    def sleep(self, seconds):
        self.server.shutdown_event.wait(seconds)

    def stop_server(self):
        self.server.shutdown()
        with suppress(OSError):
            self.server.socket.shutdown(socket.SHUT_RDWR)
        self.server.socket.close()

    def log_message(self, *_):
        pass


@contextmanager
def run_speech_server(handler_class=SpeechHandler):
    """Yield a server on a free loopback port. It has `url`, and records `requests`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler_class) as server:
        server.requests = []
        server.shutdown_event = Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown_event.set()
            server.shutdown()
