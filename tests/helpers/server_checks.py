"""Handlers and result queries that the tests of `ttsconform check-server` share."""

from helpers.speech_server import SpeechHandler

from ttsconform.tools.server import prompts

RELAXED_LIMITS = ["--max-first-audio", 60, "--max-rtf", 60, "--max-stall", 60]
LOAD_SENSITIVE_CHECKS = ("first_request", "slowdown")  # no option relaxes their limits


class ShortInputHandler(SpeechHandler):
    """Declines the two long texts, which take the longest to check."""

    def send_speech(self, text):
        if text in (prompts.DENSE_PROMPT, prompts.LONG_PROMPT):
            self.send_body(b"too long", 413)
        else:
            super().send_speech(text)


def get_failures(completed):
    """Map failed checks to their verdicts, except `LOAD_SENSITIVE_CHECKS`."""
    return {
        result["op"]: result["verdict"]
        for result in completed.get_results()
        if result["verdict"] not in ("pass", "unsupported", "not-run")
        and result["op"] not in LOAD_SENSITIVE_CHECKS
    }
