"""Redacts user names, host names and home directories from text that is meant to be published."""

import os
import re
import socket
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from ttsconform.suites.results.schema import Result, Run

HOME_DIRECTORY = re.compile(
    r"""(?ix)
      [a-z]:[\\/]+Users[\\/]+ (?P<windows> [^\\/:*?"<>|\n]{1,40} (?=[\\/]) | [^\\/\s"']+ )
    | (?<![\w.-]) (?:/[\w.-]+){0,3}? /(?:home|Users)/ (?P<posix> [^/\s"':,;)]+ )
    | (?<![\w.-]) /root \b
    """
)
FREE_TEXT_FIELDS = ("message", "diagnosis", "expectation", "replay", "output")
# These identify nobody, and occur in our own messages.
GENERIC_NAMES = {
    "root",
    "runner",
    "user",
    "home",
    "test",
    "linux",
    "ubuntu",
    "localhost",
    "cpu",
    "gpu",
    "cuda",
    "vulkan",
}


def create_redactor(corpus: str, public_text: str = "") -> Callable[[str], str]:
    """Return a function that replaces home directories by `~` and private names by `(redacted)`.

    The names are this machine's user and host, and the users whose home directories occur in `corpus`.
    A name that is also a word of `public_text`, such as a user called "amd", identifies nobody and stays.
    """
    home = Path.home()
    host_name = socket.gethostname()
    names = {match["windows"] or match["posix"] or "" for match in HOME_DIRECTORY.finditer(corpus)}
    names |= {os.environ.get("USER", ""), home.name, host_name, host_name.split(".")[0]}
    public_words = GENERIC_NAMES.union(re.findall(r"[^\W_]+", public_text.lower()))
    private_names = [name for name in names if name and name.lower() not in public_words]
    alternatives = "|".join(map(re.escape, sorted(private_names, key=len, reverse=True)))
    name_pattern = re.compile(rf"(?i)(?<![^\W_])(?:{alternatives})(?![^\W_])")
    own_home_pattern = re.compile(rf"(?<![\w.-]){re.escape(str(home))}\b")

    def redact_text(text: str) -> str:
        if not text:
            return text
        if home.name:  # the home directory may be "/"
            text = own_home_pattern.sub("~", text)
        text = HOME_DIRECTORY.sub("~", text)
        return name_pattern.sub("(redacted)", text) if private_names else text

    return redact_text


def redact_run(run: Run) -> Run:
    """Return a copy of `run` whose free text holds no home directory, user name or host name."""
    free_texts = [*run.problems, *(text for result in run.results for text in _list_free_texts(result))]
    free_texts += [text for info in run.backends for text in (info.unavailable, info.driver, info.device)]
    public_texts = [run.job, *(result.id for result in run.results)]
    public_texts += [
        f"{info.name} {info.engine} {HOME_DIRECTORY.sub('', info.device)}" for info in run.backends
    ]
    redact_text = create_redactor("\n".join(set(free_texts)), " ".join(set(public_texts)))
    results = [
        replace(
            result, **dict(zip(FREE_TEXT_FIELDS, map(redact_text, _list_free_texts(result)), strict=True))
        )
        for result in run.results
    ]
    backends = [
        replace(
            info,
            unavailable=redact_text(info.unavailable),
            device=redact_text(info.device),
            driver=redact_text(info.driver),
            calibration_failures=[
                replace(failure, message=redact_text(failure.message))
                for failure in info.calibration_failures
            ],
        )
        for info in run.backends
    ]
    return replace(run, results=results, backends=backends, problems=list(map(redact_text, run.problems)))


def _list_free_texts(result: Result) -> list[str]:
    return [getattr(result, name) for name in FREE_TEXT_FIELDS]
