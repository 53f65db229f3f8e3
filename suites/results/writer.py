"""Writes the results file incrementally. It is valid JSON after each write, in case the run is killed."""

import os
import platform
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ttsconform.fixtures.errors import InputError
from ttsconform.suites.results.file_names import REPORT_FILE_NAMES, RESULTS_FILE_NAME
from ttsconform.suites.results.output_directory import archive_results, claim_output_directory
from ttsconform.suites.results.privacy import redact_run
from ttsconform.suites.results.schema import Result, Run

_HEADER = b'{"results":['


def create_run() -> Run:
    """Create an empty run that starts now, on this machine."""
    return Run(
        version=version("ttsconform"),
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        system=f"{platform.system()} {platform.machine()}",
        results=[],
    )


class ResultsWriter:
    """Keeps the results file in `directory` in step with `run`, and archives the previous one.

    The results come first and are only appended. The trailer, which holds the run's other fields,
    is rewritten after them on each write.
    """

    def __init__(self, directory: Path, run: Run) -> None:
        self.run = run
        self.path = directory / RESULTS_FILE_NAME
        self._trailer_offset = len(_HEADER)
        self._tail = b""  # what the file holds from that offset on
        with ExitStack() as resources:
            resources.enter_context(claim_output_directory(directory))
            self.archived_path = archive_results(directory)
            try:
                # If this run is killed, an earlier run's passing report must not remain beside its results.
                for file_name in REPORT_FILE_NAMES:
                    (directory / file_name).unlink(missing_ok=True)
                self._file = resources.enter_context(self.path.open("wb", buffering=0))
                self._file.write(_HEADER)
            except OSError as error:
                raise InputError(f"cannot write {self.path}: {error.strerror}") from None
            self.save_run()
            self._resources = resources.pop_all()

    def add_result(self, result: Result) -> None:
        """Append `result` to the run and to the file."""
        separator = b",\n" if self.run.results else b"\n"
        (redacted,) = redact_run(replace(self.run, results=[result])).results
        self._write_tail(separator + msgspec.json.encode(redacted))
        self.run.results.append(result)

    def save_run(self, *, durable: bool = False) -> None:
        """Write the run's fields other than its results.

        `durable` calls fsync, so that the data survives if the next case freezes the machine.
        """
        self._write_tail(b"", durable=durable)

    def close(self) -> None:
        """Close the file and unlock the directory."""
        self._resources.close()

    def _write_tail(self, entry: bytes, *, durable: bool = False) -> None:
        """Write `entry` after the last result, followed by the trailer, in one system call."""
        run_fields = msgspec.to_builtins(redact_run(replace(self.run, results=[])))
        del run_fields["results"]
        trailer = b"\n]," + msgspec.json.encode(run_fields).removeprefix(b"{")
        tail = (entry + trailer).ljust(len(self._tail))  # spaces overwrite the rest of a longer one
        try:
            self._overwrite_tail(tail)
            if durable:
                os.fsync(self._file.fileno())
        except OSError as error:
            with suppress(OSError):  # the previous tail needs no new space, so it fits on a full disk
                self._overwrite_tail(self._tail)
                self._file.truncate()
            raise InputError(f"cannot write {self.path}: {error.strerror}") from None
        self._tail = tail[len(entry) :]
        self._trailer_offset += len(entry)

    def _overwrite_tail(self, tail: bytes) -> None:
        self._file.seek(self._trailer_offset)
        while tail:  # a write is short if the disk fills; the next one raises
            tail = tail[self._file.write(tail) :]
