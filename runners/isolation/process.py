"""The parent's handle on one worker process: requests with a timeout, a memory limit, and cleanup."""

import os
import queue
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, ClassVar

import msgspec
import numpy as np
import psutil

from ttsconform.runners.isolation.messages import (
    NODE_INDEX_FILE_NAME,
    REPLY_PREFIX,
    CallFunction,
    FailureVerdict,
    LoadGraph,
    Reply,
    Request,
)
from ttsconform.runners.protocol import NO_NODE_INDEX

WORKER_MODULE = "ttsconform.runners.isolation.worker"
POLL_INTERVAL_SECONDS = 0.05
EXIT_TIMEOUT_SECONDS = 10
OUTPUT_TAIL_BYTES = 4096
# During one request a worker may allocate MAX_TENSOR_COPY_COUNT times the size of its graph's tensors,
# plus MAX_ENGINE_OVERHEAD_BYTES.
MAX_TENSOR_COPY_COUNT = 16
MAX_ENGINE_OVERHEAD_BYTES = 2**32
MIN_AVAILABLE_BYTES = 2**28
FATAL_VERDICTS: tuple[FailureVerdict, ...] = ("crash", "hang", "device-lost")
# By default glibc returns large blocks to the kernel after each call, and the page faults of the next
# call look like a slow op. These settings retain the blocks. Other allocators ignore them.
ALLOCATOR_ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": str(2**27), "MALLOC_TRIM_THRESHOLD_": str(2**29)}


class WorkerFailure(Exception):
    """A request failed with `verdict`.

    `output` is the end of the worker's stdout and stderr. `node_index` is the running node, if known.
    """

    def __init__(
        self, verdict: FailureVerdict, message: str, output: str = "", node_index: int | None = None
    ) -> None:
        super().__init__(message)
        self.verdict = verdict
        self.output = output
        self.node_index = node_index


class WorkerProcess:
    """A running worker. It is killed, with its descendants, at the latest when this object is collected."""

    instances: ClassVar["weakref.WeakSet[WorkerProcess]"] = weakref.WeakSet()

    def __init__(self) -> None:
        self.scratch_directory = Path(tempfile.mkdtemp(prefix="ttsconform-"))
        np.int64(NO_NODE_INDEX).tofile(self.scratch_directory / NODE_INDEX_FILE_NAME)
        self._process = subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-u",
                "-m",
                WORKER_MODULE,
                str(self.scratch_directory),
                *filter(None, sys.path),
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=ALLOCATOR_ENVIRONMENT | dict(os.environ),
            start_new_session=True,
        )
        self.process_info = psutil.Process(self._process.pid)
        cleanup_process = _start_cleanup_process(self._process.pid, self.scratch_directory)
        self._finalizer = weakref.finalize(
            self, _kill_worker, self._process, self.process_info, self.scratch_directory, cleanup_process
        )
        self.instances.add(self)
        self._tensor_bytes = 0  # of the graph that was loaded last
        self._replies: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._output_tail = bytearray()
        self._output_reader = threading.Thread(
            target=_read_output_tail, args=(self._process.stderr, self._output_tail), daemon=True
        )
        self._output_reader.start()
        reply_reader = threading.Thread(
            target=_read_replies, args=(self._process.stdout, self._replies), daemon=True
        )
        reply_reader.start()

    @property
    def is_alive(self) -> bool:
        """False once `kill` has run. A fatal failure in `receive_reply` calls it."""
        return self._finalizer.alive

    def kill(self) -> None:
        """Kill the worker and its descendants, and remove its scratch directory. Later calls do nothing."""
        self._finalizer()

    def send_request(self, request: Request) -> None:
        """Send `request` without waiting for its reply."""
        assert self._process.stdin
        self._output_tail.clear()
        if isinstance(request, LoadGraph):
            self._tensor_bytes = request.graph.tensor_bytes
        with suppress(OSError):  # `receive_reply` reports a dead worker
            self._process.stdin.write(msgspec.json.encode(request) + b"\n")
            self._process.stdin.flush()

    def receive_reply[T](self, reply_type: type[T], timeout_seconds: float, activity: str) -> T:
        """Wait for the next reply and decode it as `reply_type`, or raise WorkerFailure.

        `activity`, such as "loading", completes the phrase "while ..." in failure messages.
        """
        reply = self._wait_for_reply(timeout_seconds, activity)
        if reply.failure in FATAL_VERDICTS:
            raise self._kill_with_failure(reply.failure, f"{reply.message} (while {activity})")
        if reply.failure:
            raise WorkerFailure(reply.failure, reply.message)
        return msgspec.json.decode(reply.value, type=reply_type)

    def _wait_for_reply(self, timeout_seconds: float, activity: str) -> Reply:
        deadline = time.monotonic() + timeout_seconds
        initial_resident_bytes = 0
        while True:
            with suppress(queue.Empty):
                return msgspec.json.decode(self._replies.get(timeout=POLL_INTERVAL_SECONDS), type=Reply)
            if self._process.poll() is not None:
                message = f"the worker {_describe_exit(self._process.returncode)} while {activity}"
                raise self._kill_with_failure("crash", message)
            if time.monotonic() > deadline:
                message = f"no reply within {timeout_seconds:.3g} s while {activity}; killed"
                raise self._kill_with_failure("hang", message)
            if not initial_resident_bytes:
                initial_resident_bytes = self._get_resident_bytes()
            self._enforce_memory_limit(self._get_resident_bytes() - initial_resident_bytes, activity)

    def _get_resident_bytes(self) -> int:
        with suppress(psutil.Error):
            return int(self.process_info.memory_info().rss)
        return 0

    def _enforce_memory_limit(self, allocated_bytes: int, activity: str) -> None:
        """Kill the worker before the machine swaps, or the kernel's OOM killer chooses another process."""
        if allocated_bytes < MIN_AVAILABLE_BYTES:
            return
        is_out_of_memory = psutil.virtual_memory().available < MIN_AVAILABLE_BYTES
        overhead_bytes = allocated_bytes - MAX_TENSOR_COPY_COUNT * self._tensor_bytes
        is_over_limit = overhead_bytes > MAX_ENGINE_OVERHEAD_BYTES
        if not is_out_of_memory and not is_over_limit:
            return
        message = (
            f"the worker allocated {allocated_bytes / 1e9:.1f} GB while {activity}, "
            f"for {self._tensor_bytes / 1e9:.2g} GB of tensors"
        )
        if is_out_of_memory:
            message += ", and the machine ran out of memory"
        raise self._kill_with_failure("crash" if is_over_limit else "too-large", f"{message}; killed")

    def _kill_with_failure(self, verdict: FailureVerdict, message: str) -> WorkerFailure:
        """Kill the worker, and return a failure with its last output and its running node."""
        node_index = int(np.fromfile(self.scratch_directory / NODE_INDEX_FILE_NAME, np.int64)[0])
        self.kill()
        self._output_reader.join(timeout=1)
        output = self._output_tail.decode(errors="replace").strip()
        return WorkerFailure(verdict, message, output, None if node_index == NO_NODE_INDEX else node_index)


def call_in_worker[T](
    function: str, options: dict[str, Any], reply_type: type[T], *, timeout_seconds: float, activity: str
) -> T:
    """Call `function` ("module:name") with the keyword arguments `options` in a new worker.

    Returns its result, decoded as `reply_type`, or raises WorkerFailure.
    """
    worker = WorkerProcess()
    try:
        worker.send_request(CallFunction(function, options))
        return worker.receive_reply(reply_type, timeout_seconds, activity)
    finally:
        worker.kill()


def _read_replies(stream: IO[bytes], replies: queue.SimpleQueue[bytes]) -> None:
    with stream:
        for line in stream:
            if line.startswith(REPLY_PREFIX):
                replies.put(line.removeprefix(REPLY_PREFIX))


def _read_output_tail(stream: IO[bytes], tail: bytearray) -> None:
    with stream:
        while chunk := os.read(stream.fileno(), 65536):
            tail[:] = (tail + chunk)[-OUTPUT_TAIL_BYTES:]


def _describe_exit(return_code: int) -> str:
    if -return_code in tuple(signal.Signals):
        return f"was killed by {signal.Signals(-return_code).name}"
    if return_code < 256:
        return f"exited with status {return_code}"
    return f"exited with status {hex(return_code)}"  # a Windows NTSTATUS


def _start_cleanup_process(process_group_id: int, scratch_directory: Path) -> subprocess.Popen[bytes] | None:
    """Start a shell that kills the worker's process group when our end of its stdin closes.

    It runs in its own session, so it also cleans up after this process is killed.
    """
    if sys.platform == "win32":
        return None
    script = 'read -r _; kill -KILL "-$1"; rm -rf "$2"'
    return subprocess.Popen(
        ["/bin/sh", "-c", script, "guard", str(process_group_id), scratch_directory],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


def _kill_worker(
    process: subprocess.Popen[bytes],
    process_info: psutil.Process,
    scratch_directory: Path,
    cleanup_process: subprocess.Popen[bytes] | None,
) -> None:
    with suppress(psutil.Error):
        for child in process_info.children(recursive=True):
            with suppress(psutil.Error):
                child.kill()
    if cleanup_process:
        cleanup_process.communicate()  # the process group includes the orphans of a dead worker
    process.kill()
    # A process that is blocked inside a GPU driver cannot exit until the driver returns.
    with suppress(subprocess.TimeoutExpired):
        process.wait(timeout=EXIT_TIMEOUT_SECONDS)
    with suppress(OSError):
        assert process.stdin
        process.stdin.close()
    shutil.rmtree(scratch_directory, ignore_errors=True)
