"""Injects kills, a full disk and concurrent use into the recorder, and counts failed rounds. For Linux.

    python benchmarks/abuse_recording.py [--times 100] [--seed 0]

Each round ends with a recording that must succeed, and must leave nothing but a valid golden.
"""

import argparse
import multiprocessing
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from math import ceil
from multiprocessing.process import BaseProcess
from pathlib import Path

import psutil

from ttsconform.fixtures.errors import InputError
from ttsconform.fixtures.models.registry import MODELS
from ttsconform.golden.cache import INPUT_ERROR_EXIT_STATUS
from ttsconform.golden.fingerprint import compute_fingerprint
from ttsconform.golden.recorder import fill_cache_entry, record_model
from ttsconform.golden.store import SMOKE_DIRECTORY, open_golden

MODEL_NAME = "qwen3-tts-narrow"
POLL_INTERVAL_SECONDS = 0.02
ORPHAN_TIMEOUT_SECONDS = 60

# The fork server has already imported PyTorch, so that kills occur during the recording and not before it.
PROCESS_CONTEXT = multiprocessing.get_context("forkserver")
PROCESS_CONTEXT.set_forkserver_preload(
    [f"ttsconform.fixtures.models.{MODELS[MODEL_NAME].module_name}", "ttsconform.golden.recorder"]
)

type RecordFunction = Callable[[str, Path], None]


class InvariantError(Exception):
    """A round left the cache or a process in an invalid state."""


def check_invariant(condition: object, message: str) -> None:
    """Raise InvariantError with `message` unless `condition` is true."""
    if not condition:
        raise InvariantError(message)


def _run_recorder(record: RecordFunction, directory: Path, max_file_bytes: int) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))
    try:
        record(MODEL_NAME, directory)
    except InputError:
        sys.exit(INPUT_ERROR_EXIT_STATUS)


def start_recorder(record: RecordFunction, directory: Path, max_file_bytes: int = 2**40) -> BaseProcess:
    """Start a process that calls `record` with a limit on file size."""
    process = PROCESS_CONTEXT.Process(target=_run_recorder, args=(record, directory, max_file_bytes))
    process.start()
    return process


def wait_for_exit(process: BaseProcess) -> int | None:
    """Wait for `process`, and return its exit status."""
    process.join()
    return process.exitcode


class FaultInjector:
    """Each public method runs one round on an empty cache, and returns whether the fault was injected.

    A kill that arrives after the recording has ended injects no fault.
    """

    def __init__(self, seed: int, scratch_directory: Path) -> None:
        self.cache_directory = scratch_directory / "un café's cache"
        self._rng = random.Random(seed)
        self._golden_directory = (
            self.cache_directory / "goldens" / MODEL_NAME / compute_fingerprint(MODEL_NAME)
        )
        self._recording_seconds = 0.0
        self._verify_next_recording(fill_cache_entry)

    def kill_recorder(self) -> bool:
        """Kill the recorder while it fills the cache."""
        was_killed = self._kill_at_random_time(start_recorder(fill_cache_entry, self._golden_directory))
        if self._golden_directory.exists():
            open_golden(self._golden_directory)
        self._verify_next_recording(fill_cache_entry)
        return was_killed

    def kill_during_replacement(self) -> bool:
        """Kill the recorder while it replaces an existing golden."""
        shutil.copytree(SMOKE_DIRECTORY / MODEL_NAME, self._golden_directory)
        was_killed = self._kill_at_random_time(start_recorder(record_model, self._golden_directory))
        self._verify_next_recording(record_model)
        return was_killed

    def kill_parent(self) -> bool:
        """Kill the process that waits for the recorder, which must then exit too."""
        code = (
            f"from ttsconform.golden.cache import ensure_cached_golden; ensure_cached_golden({MODEL_NAME!r})"
        )
        environment = os.environ | {"TTSCONFORM_CACHE": str(self.cache_directory)}
        with psutil.Popen([sys.executable, "-c", code], env=environment, stderr=subprocess.DEVNULL) as parent:
            while not (recorders := parent.children()):
                check_invariant(parent.poll() is None, "the parent started no recorder")
                time.sleep(POLL_INTERVAL_SECONDS)
            time.sleep(self._rng.uniform(0, self._recording_seconds))
            parent.kill()
        was_recording = not self._golden_directory.exists()
        deadline = time.monotonic() + ORPHAN_TIMEOUT_SECONDS
        with suppress(psutil.NoSuchProcess):
            while recorders[0].status() != psutil.STATUS_ZOMBIE:
                check_invariant(time.monotonic() < deadline, "the recorder outlived its parent")
                time.sleep(POLL_INTERVAL_SECONDS)
        if was_recording:
            check_invariant(not self._golden_directory.exists(), "the recorder finished without its parent")
        self._verify_next_recording(fill_cache_entry)
        return was_recording

    def fill_disk(self) -> bool:
        """Simulate a full disk by a limit on file size: a write fails at a random offset, with EFBIG."""
        largest_file_bytes = max(path.stat().st_size for path in (SMOKE_DIRECTORY / MODEL_NAME).iterdir())
        max_file_bytes = self._rng.randrange(largest_file_bytes * 9 // 10)
        exit_status = wait_for_exit(start_recorder(fill_cache_entry, self._golden_directory, max_file_bytes))
        check_invariant(
            exit_status == INPUT_ERROR_EXIT_STATUS, f"it exited with status {exit_status}, not an InputError"
        )
        check_invariant(not self._list_cache_entries(), "a staging directory remains")
        self._verify_next_recording(fill_cache_entry)
        return True

    def share_cache(self) -> bool:
        """Start two recorders and kill one, which may hold the lock. The other must succeed."""
        recorders = [start_recorder(fill_cache_entry, self._golden_directory) for _ in range(2)]
        target, other = self._rng.sample(recorders, 2)
        was_killed = self._kill_at_random_time(target)
        check_invariant(wait_for_exit(other) == 0, "the other recorder failed")
        open_golden(self._golden_directory)
        self._verify_next_recording(fill_cache_entry)
        return was_killed

    def _list_cache_entries(self) -> list[Path]:
        return [path for path in self._golden_directory.parent.iterdir() if path.is_dir()]

    def _verify_next_recording(self, record: RecordFunction) -> None:
        """Record without a fault. The duration is kept, so that kill times follow the machine's load."""
        directory = self._golden_directory
        is_new = not directory.exists()
        process = start_recorder(record, directory)
        start_time = time.monotonic()
        check_invariant(wait_for_exit(process) == 0, "the next recording failed")
        if is_new:
            self._recording_seconds = time.monotonic() - start_time
        expected_names = {"golden.json", *open_golden(directory).manifest.files}
        actual_names = {path.name for path in directory.iterdir()}
        check_invariant(actual_names == expected_names, "the golden holds other files")
        check_invariant(self._list_cache_entries() == [directory], "a staging directory remains")

    def _kill_at_random_time(self, process: BaseProcess) -> bool:
        time.sleep(self._rng.uniform(0, 1.1 * self._recording_seconds))
        process.kill()
        return wait_for_exit(process) == -signal.SIGKILL


def main() -> int:
    """Print one row of counts for each fault, and return 1 if any round failed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--times", type=int, default=100, help="kills of the recorder; each other fault has a tenth as many"
    )
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    other_round_count = ceil(arguments.times / 10)
    total_failed_count = 0
    with tempfile.TemporaryDirectory() as scratch_directory:
        injector = FaultInjector(arguments.seed, Path(scratch_directory))
        round_counts = {
            injector.kill_recorder: arguments.times,
            injector.kill_during_replacement: other_round_count,
            injector.kill_parent: other_round_count,
            injector.fill_disk: other_round_count,
            injector.share_cache: other_round_count,
        }
        print(f"{'fault':<26}rounds  injected  failed")
        for run_round, round_count in round_counts.items():
            fault_name = run_round.__name__.replace("_", " ")
            injected_count = 0
            failed_count = 0
            for _ in range(round_count):
                shutil.rmtree(injector.cache_directory, ignore_errors=True)
                try:
                    injected_count += run_round()
                except (InvariantError, InputError) as error:
                    failed_count += 1
                    print(f"{fault_name}: {error}", file=sys.stderr)
            print(f"{fault_name:<26}{round_count:>6}{injected_count:>10}{failed_count:>8}", flush=True)
            total_failed_count += failed_count
    return int(total_failed_count > 0)


if __name__ == "__main__":
    sys.exit(main())
