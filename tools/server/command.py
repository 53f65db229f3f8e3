"""`ttsconform check-server`: checks a speech endpoint's audio, words, latency and liveness."""

import argparse
import shlex

import msgspec

from ttsconform.fixtures.errors import InputError
from ttsconform.suites.plugin.options import parse_seconds
from ttsconform.suites.results.schema import BackendInfo, Result
from ttsconform.tools.publishing import add_output_options, print_escaped, print_run_status, publish_run
from ttsconform.tools.server.api_key import API_KEY_VARIABLE, ApiKey
from ttsconform.tools.server.checks import ServerChecker, ServerLimits, run_check
from ttsconform.tools.server.client import SpeechClient
from ttsconform.tools.server.synthesis import Synthesizer
from ttsconform.tools.server.word_checker import DEFAULT_CHECKPOINT, NO_CHECKPOINT, WordChecker

STAGE_NAME = "server"
MAX_TIMEOUT_SECONDS = 3600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    parser.epilog = f"If the server needs a key, put it in {API_KEY_VARIABLE}."
    parser.add_argument("url", metavar="URL", help="the server, its /v1, or its whole speech endpoint")
    parser.add_argument("--model", default="tts-1", help="the model to request (default: tts-1)")
    parser.add_argument("--voice", default="alloy", help="the voice to request (default: alloy)")
    parser.add_argument(
        "--extra", default="{}", metavar="JSON", help='more fields for each request, such as {"seed": 1}'
    )
    parser.add_argument(
        "--stream-format",
        choices=("audio", "sse"),
        default="audio",
        help="request streams as raw audio or as server-sent events (default: audio)",
    )
    parser.add_argument(
        "--recognizer",
        default=DEFAULT_CHECKPOINT,
        metavar="CHECKPOINT",
        help=f"a wav2vec 2.0 CTC model's hub name or directory (default: {DEFAULT_CHECKPOINT}); "
        f"`{NO_CHECKPOINT}` leaves the words unchecked, so the run cannot pass",
    )
    for flag, default, metavar, description in (
        ("--timeout", 60.0, "SECONDS", "the time after which a short request is a hang"),
        ("--max-first-audio", 2.0, "SECONDS", "the longest wait for a stream's first audio"),
        ("--max-rtf", 1.0, "FACTOR", "the most seconds of computation per second of speech"),
        ("--max-stall", 1.0, "SECONDS", "the longest pause in a stream, beyond twice a sentence's time"),
    ):
        help_text = f"{description} (default: {default:g})"
        parser.add_argument(flag, type=parse_seconds, default=default, metavar=metavar, help=help_text)
    add_output_options(parser, STAGE_NAME)


def main(arguments: argparse.Namespace) -> int:
    """Run every check, write the report, and return the exit status."""
    api_key = ApiKey()
    try:
        return _run_checks(arguments, api_key)
    except InputError as error:
        # Redacted, and escaped to one line, because the message may quote the server.
        raise InputError(ascii(api_key.redact_text(str(error)))[1:-1]) from None


def _run_checks(arguments: argparse.Namespace, api_key: ApiKey) -> int:
    checker = _create_checker(arguments, api_key)
    backend = BackendInfo(name=api_key.redact_text(arguments.name or STAGE_NAME), device="a server")
    model = api_key.redact_text(arguments.model)
    replay_command = api_key.redact_text(_build_replay_command(arguments))
    with publish_run(arguments.out, backend) as writer:
        run = writer.run
        for check_name, check in checker.list_checks():
            case_id = f"{model}/{STAGE_NAME}/{check_name}"
            run.running = [(backend.name, case_id)]
            writer.save_run()
            outcome = run_check(check)
            print_escaped(f"{outcome.verdict:<13}{check_name:<18}{outcome.message}")
            run.running = []
            # `not-run` is not a failing verdict, so the first one is recorded as a failure of the run.
            if outcome.verdict == "not-run" and all(result.verdict != "not-run" for result in run.results):
                run.problems.append(f"{check_name} did not run: {outcome.message}")
            writer.add_result(
                Result(
                    id=case_id,
                    backend=backend.name,
                    model=model,
                    stage=STAGE_NAME,
                    op=check_name,
                    verdict=outcome.verdict,
                    kind="request",
                    weight_type="",
                    message=outcome.message,
                    time_ms=_convert_to_ms(outcome.seconds),
                    ceiling_ms=_convert_to_ms(outcome.ceiling_seconds),
                    replay=replay_command,
                )
            )
    return print_run_status(run, arguments.out)


def _create_checker(arguments: argparse.Namespace, api_key: ApiKey) -> ServerChecker:
    client = SpeechClient(arguments.url, api_key)
    try:
        extra_fields = msgspec.json.decode(arguments.extra, type=dict[str, object])
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InputError(f"--extra is not a JSON object: {error}") from None
    if arguments.timeout > MAX_TIMEOUT_SECONDS:
        raise InputError(f"--timeout is at most {MAX_TIMEOUT_SECONDS} seconds")
    limits = ServerLimits(
        max_first_audio_seconds=arguments.max_first_audio,
        max_real_time_factor=arguments.max_rtf,
        max_stall_seconds=arguments.max_stall,
    )
    request_fields = {"model": arguments.model, "voice": arguments.voice, **extra_fields}
    synthesizer = Synthesizer(client, request_fields, arguments.stream_format, arguments.timeout)
    return ServerChecker(synthesizer, WordChecker(arguments.recognizer), limits)


def _build_replay_command(arguments: argparse.Namespace) -> str:
    """Return the command line without the URL: results are published, and the address may be private."""
    argv = ["URL" if argument == arguments.url else argument for argument in arguments.argv]
    return shlex.join(["ttsconform", "check-server", *argv])


def _convert_to_ms(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds * 1e3, 1)
