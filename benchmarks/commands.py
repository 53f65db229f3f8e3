"""Runs a command as a user would, and measures it from outside."""

import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

import psutil
from msgspec.structs import replace

from ttsconform.suites.results.reader import read_run
from ttsconform.suites.results.schema import Run

TTSCONFORM = (sys.executable, "-m", "ttsconform.tools")
ROOT = Path(__file__).parents[1]


@dataclass
class CommandMeasurement:
    """The exit status, wall time and peak memory of one command."""

    exit_status: int
    seconds: float
    peak_bytes: int  # resident, summed over the command and its workers
    directory: Path

    @property
    def output(self) -> str:
        return (self.directory / "output.txt").read_text("utf-8")

    @property
    def run(self) -> Run:
        return read_run(self.directory / "ttsconform-results")


def measure_command(
    argv: Sequence[object],
    directory: Path,
    environment: Mapping[str, str] | None = None,
    sample_seconds: float = 0.1,
) -> CommandMeasurement:
    """Run `argv` in `directory`, sampling its memory every `sample_seconds`."""
    start = time.perf_counter()
    peak_bytes = 0
    with (directory / "output.txt").open("w") as output:
        process = psutil.Popen(
            list(map(str, argv)), cwd=directory, env=environment, stdout=output, stderr=subprocess.STDOUT
        )
    while True:
        with suppress(psutil.Error):
            peak_bytes = max(
                peak_bytes, sum(p.memory_info().rss for p in (process, *process.children(recursive=True)))
            )
        with suppress(psutil.TimeoutExpired):
            return CommandMeasurement(
                process.wait(sample_seconds), time.perf_counter() - start, peak_bytes, directory
            )


def replicate_results(run: Run, count: int) -> Run:
    """Return `run` with `count` results: its own, repeated under new ids."""
    copies = zip(range(count), cycle(run.results))
    return replace(run, results=[replace(result, id=f"{result.id}/{index}") for index, result in copies])
