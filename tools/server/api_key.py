"""Reads the API key, and redacts it from all output."""

import os
import re
from base64 import b64encode

from ttsconform.fixtures.errors import InputError

# Not OPENAI_API_KEY: the key for one service must not be sent to whichever URL is tested.
API_KEY_VARIABLE = "TTSCONFORM_API_KEY"
FRAGMENT_LENGTH = 6  # the shortest substring of the key that is redacted


class ApiKey:
    """The key in `API_KEY_VARIABLE`, which may be unset."""

    def __init__(self) -> None:
        key = os.environ.get(API_KEY_VARIABLE, "").strip()
        if not re.fullmatch(r"[!-~]*", key):
            raise InputError(f"{API_KEY_VARIABLE} contains a space or a character outside printable ASCII")
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._fragments = _list_fragments(key) if key else set()

    def redact_text(self, text: str) -> str:
        """Replace each whitespace-delimited token of `text` that contains a fragment of the key."""
        return re.sub(r"\S+", lambda match: self._redact_token(match[0]), text)

    def _redact_token(self, token: str) -> str:
        lowercase_token = token.lower()
        return "(key)" if any(fragment in lowercase_token for fragment in self._fragments) else token


def _list_fragments(key: str) -> set[str]:
    """Return the lowercase fixed-length substrings of `key` in plain text, in hex and in base64.

    A server may echo part of the key, or encode it along with other text, at any of base64's 3 alignments.
    """
    encodings = [key, key.encode().hex()]
    encodings += [b64encode(key.encode()[offset:]).decode() for offset in range(3)]
    length = min(FRAGMENT_LENGTH, len(key))
    return {
        encoding[start : start + length].lower()
        for encoding in encodings
        for start in range(len(encoding) - length + 1)
    }
