"""Reads and validates a results file."""

from pathlib import Path

import msgspec

from ttsconform.fixtures.errors import InputError
from ttsconform.suites.results.file_names import RESULTS_FILE_NAME
from ttsconform.suites.results.schema import FORMAT_VERSION, Run

MAX_RESULTS_FILE_BYTES = 2**30


class _FormatHeader(msgspec.Struct):
    """The one key that every format version has."""

    format: int


def resolve_results_path(path: Path) -> Path:
    """Return the results file in `path` if that is a directory, and otherwise `path`."""
    return path / RESULTS_FILE_NAME if path.is_dir() else path


def read_run(path: Path) -> Run:
    """Read a run from `path`: a results file, or the directory that contains one.

    Raises `InputError` if the file is unreadable, malformed, too large or of a newer format.
    """
    file = resolve_results_path(path)
    try:
        if file.stat().st_size > MAX_RESULTS_FILE_BYTES:
            raise InputError(f"{file} is over 1 GiB, the limit for a results file")
        text = file.read_text("utf-8-sig")
        version = msgspec.json.decode(text, type=_FormatHeader).format
        if version > FORMAT_VERSION:
            raise InputError(
                f"{file} has format {version}, and this release reads up to {FORMAT_VERSION}: upgrade it"
            )
        return msgspec.json.decode(text, type=Run)
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{file} is not a results file: {error}") from None
