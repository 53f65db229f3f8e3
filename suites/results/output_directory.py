"""Protects what an output directory already holds: a user's files, earlier results, and a concurrent run."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock, Timeout

from ttsconform.fixtures.errors import InputError
from ttsconform.suites.results.file_names import (
    DASHBOARD_FILE_NAME,
    JUNIT_FILE_NAME,
    RESULTS_FILE_NAME,
    SUMMARY_FILE_NAME,
)

ARCHIVE_DIRECTORY_NAME = "earlier"
LOCK_FILE_NAME = ".ttsconform.lock"
HEADER_BYTES = 1024
# How each of our files starts, in every release.
HEADER_PATTERNS = {
    RESULTS_FILE_NAME: rb'\{\s*"(results|format)":',
    DASHBOARD_FILE_NAME: rb"(?s).*ttsconform</title>",
    JUNIT_FILE_NAME: rb'(?s).*<testsuites name="ttsconform"',
    SUMMARY_FILE_NAME: rb"## ttsconform",
}


@contextmanager
def claim_output_directory(directory: Path) -> Iterator[None]:
    """Create and lock `directory`. Raise InputError if it is in use, or if we would replace a user's file."""
    lock = FileLock(directory / LOCK_FILE_NAME, timeout=0)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        for file_name, pattern in HEADER_PATTERNS.items():
            _require_own_file(directory / file_name, pattern)
        lock.acquire()
    except Timeout:
        raise InputError(f"another run is writing to {directory}: choose another --out") from None
    except OSError as error:
        raise InputError(f"cannot write to {directory}: {error.strerror}") from None
    try:
        yield
    finally:
        lock.release()


def _require_own_file(path: Path, header_pattern: bytes) -> None:
    if not path.is_file():
        return
    with path.open("rb") as file:
        header = file.read(HEADER_BYTES)
    if header and not re.match(header_pattern, header.removeprefix(b"\xef\xbb\xbf").lstrip()):
        raise InputError(f"{path} was not written by ttsconform, and would be replaced: choose another --out")


def archive_results(directory: Path) -> Path | None:
    """Move the results file in `directory`, if there is one, into its archive. Return the new path."""
    path = directory / RESULTS_FILE_NAME
    if not path.is_file():
        return None
    modified = datetime.fromtimestamp(path.stat().st_mtime, UTC)
    archive_directory = directory / ARCHIVE_DIRECTORY_NAME
    try:
        archive_directory.mkdir(exist_ok=True)
        descriptor, name = tempfile.mkstemp(".json", f"{modified:%Y-%m-%dT%H%M%S}-", archive_directory)
        os.close(descriptor)
        return path.replace(archive_directory / Path(name).name)
    except OSError as error:
        raise InputError(f"cannot move {path} into {archive_directory}: {error.strerror}") from None


def write_file(path: Path, content: bytes) -> None:
    """Write `content` to `path`, or to the target of that link. A failed write leaves the old content."""
    target = path.resolve()
    temporary_path = target.with_name(f".{target.name}.{os.getpid()}.tmp")
    try:
        if target.exists() and not target.is_file():  # a device cannot be replaced
            target.write_bytes(content)
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            temporary_path.write_bytes(content)
            if target.exists():
                temporary_path.chmod(target.stat().st_mode)
            temporary_path.replace(target)
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
