"""The worker process, which holds one runner. Only workers load drivers, so only they can hang or crash."""

import ctypes
import faulthandler
import gc
import os
import pkgutil
import queue
import shutil
import sys
import tempfile
import threading
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO, cast

import msgspec
import numpy as np
import psutil

from ttsconform.fixtures.ops.precision import Contract
from ttsconform.fixtures.ops.sources import LazyWeights, Source, materialize_tensor
from ttsconform.runners import protocol
from ttsconform.runners.isolation import messages
from ttsconform.runners.isolation.messages import FailureVerdict, Reply, Request, RunTiming
from ttsconform.runners.isolation.peak_memory import PeakMemoryMeter
from ttsconform.runners.isolation.program_monitor import ProgramMonitor, ReadWaitDetector
from ttsconform.runners.protocol import MemoryUsage


class OutOfBoundsWrite(Exception):
    """A run changed a guard region."""


VERDICTS_BY_EXCEPTION: dict[type[Exception], FailureVerdict] = {
    OutOfBoundsWrite: "wrong",
    protocol.Unavailable: "not-run",
    protocol.Unsupported: "unsupported",
    protocol.Fallback: "fallback",
    protocol.TooLarge: "too-large",
    MemoryError: "too-large",
    protocol.DeviceLost: "device-lost",
}
LARGE_WEIGHT_BYTES = 2**30  # closing a graph with more weights than this also trims the heap


class RequestHandler:
    """Executes the supervisor's requests on one runner."""

    _runner: protocol.Runner
    _peak_memory: PeakMemoryMeter  # since the last load

    def __init__(self, scratch_directory: Path) -> None:
        self._scratch_directory = scratch_directory
        self._loaded_graphs: list[ProgramMonitor] = []  # requests apply to the last
        self._wait_detector = ReadWaitDetector()
        # After a hang or crash, the supervisor reads this file to identify the node.
        self._node_index = np.memmap(scratch_directory / messages.NODE_INDEX_FILE_NAME, np.int64, "r+").data

    def handle_request(self, line: bytes) -> Reply:
        """Execute the JSON request in `line`. An exception becomes a reply with a failure verdict."""
        try:
            value = self._dispatch_request(msgspec.json.decode(line, type=Request))
            return Reply(msgspec.Raw(msgspec.json.encode(value)))
        except Exception as error:
            for exception_type, verdict in VERDICTS_BY_EXCEPTION.items():
                if isinstance(error, exception_type):
                    return Reply(failure=verdict, message=str(error) or type(error).__name__)
            traceback.print_exc()
            return Reply(failure="crash", message=f"{type(error).__name__}: {error}")

    def _dispatch_request(self, request: Request) -> object:
        match request:
            case messages.CreateRunner(factory, options):
                self._runner = pkgutil.resolve_name(factory)(**options)
                gc.freeze()  # scanning an engine's modules would add 0.1 s to each collection
                return self._runner.describe()
            case messages.CallFunction(function, options):
                return pkgutil.resolve_name(function)(**options)
            case messages.LoadGraph():
                return self._load_graph(request)
            case messages.ResumeProgram():
                self._unload_graph()
            case messages.QueryMemory():
                return self._measure_memory()
            case messages.WriteInputs(sources):
                self._write_inputs(sources)
            case messages.RunProgram(count, max_seconds):
                return self._run_program(count, max_seconds)
            case messages.ReadOutputs(is_deviant):
                self._save_outputs(is_deviant)
        return None

    def _load_graph(self, request: messages.LoadGraph) -> list[list[Contract]]:
        while self._loaded_graphs and not request.keep_loaded:
            self._unload_graph()
        runner = self._runner
        if request.mode:
            runner = cast(protocol.HasModes, runner).in_mode(request.mode)
        graph = request.graph
        self._peak_memory = PeakMemoryMeter()
        program = runner.load(graph, LazyWeights(graph, request.sources))
        self._loaded_graphs.append(ProgramMonitor(graph, program, self._wait_detector))
        self._write_inputs({name: request.sources[name] for name in graph.inputs})
        return [protocol.list_declared_contracts(runner, graph, node) for node in graph.nodes]

    def _unload_graph(self) -> None:
        weight_bytes = self._loaded_graphs[-1].graph.weight_bytes
        self._loaded_graphs.pop().program.close()  # keeps no reference, so that the program can be collected
        if weight_bytes > LARGE_WEIGHT_BYTES:
            _release_free_memory()

    def _write_inputs(self, sources: Mapping[str, Source]) -> None:
        monitor = self._loaded_graphs[-1]
        monitor.reset_comparison()
        for name, source in sources.items():
            monitor.program.write(name, materialize_tensor(source, monitor.graph.inputs[name]))

    def _run_program(self, count: int, max_seconds: float) -> list[RunTiming]:
        monitor = self._loaded_graphs[-1]
        timings: list[RunTiming] = []
        total_seconds = 0.0
        while not timings or (len(timings) < count and total_seconds < max_seconds):
            timings.append(monitor.time_run(self._set_node_index))
            total_seconds += timings[-1].seconds
        timings[-1].peak_bytes = self._peak_memory.read_growth_bytes()
        program = monitor.program
        if isinstance(program, protocol.HasGuardRegions) and (name := program.find_overwritten_guard()):
            raise OutOfBoundsWrite(f"a kernel wrote out of bounds, past the end of {name}")
        return timings

    def _save_outputs(self, is_deviant: bool) -> None:
        monitor = self._loaded_graphs[-1]
        outputs = monitor.deviant_outputs if is_deviant else monitor.read_outputs()
        assert outputs is not None
        path = self._scratch_directory / messages.OUTPUTS_FILE_NAME
        try:
            # Overwritten in place: truncation would free its cached pages, and makes ext4 flush it.
            with path.open("r+b" if path.exists() else "wb") as file:
                for name in monitor.graph.outputs:
                    np.save(file, outputs[name])
        except OSError as error:  # a full disk is not an engine failure
            message = f"cannot write the outputs to {self._scratch_directory}: {error}"
            raise protocol.Unavailable(message) from None

    def _measure_memory(self) -> MemoryUsage:
        _release_free_memory()  # a leak could otherwise grow into freed pages without changing the total
        device_bytes = self._runner.device_bytes() if isinstance(self._runner, protocol.CountsMemory) else 0
        return MemoryUsage(host_bytes=psutil.Process().memory_info().rss, device_bytes=device_bytes)

    def _set_node_index(self, node_index: int) -> None:
        self._node_index[0] = node_index


def _release_free_memory() -> None:
    """Collect garbage and trim the heap, because glibc keeps freed memory resident."""
    gc.collect()
    if sys.platform == "linux":
        c_library = ctypes.CDLL(None)
        if hasattr(c_library, "malloc_trim"):  # only glibc has it
            c_library.malloc_trim(0)


def _read_requests(stream: BinaryIO, requests: queue.SimpleQueue[bytes], scratch_directory: Path) -> None:
    for line in stream:
        requests.put(line)
    # The supervisor has exited. Exit from this thread, since the main thread may be blocked in a kernel.
    shutil.rmtree(scratch_directory, ignore_errors=True)
    os._exit(1)


def main() -> None:
    """Serve requests from stdin until it closes. The only argument is the scratch directory."""
    scratch_directory = Path(sys.argv[1])
    sys.path += [entry for entry in sys.argv[2:] if entry not in sys.path]  # the supervisor's
    tempfile.tempdir = str(scratch_directory)  # so a runner's temporary files are removed after a crash too
    faulthandler.enable()
    # Engines print and may read stdin, so the messages move to private file descriptors.
    request_stream = os.fdopen(os.dup(0), "rb")
    reply_stream = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    request_reader = threading.Thread(
        target=_read_requests, args=(request_stream, requests, scratch_directory), daemon=True
    )
    request_reader.start()
    handler = RequestHandler(scratch_directory)
    while True:
        reply = handler.handle_request(requests.get())
        reply_stream.write(b"\n" + messages.REPLY_PREFIX + msgspec.json.encode(reply) + b"\n")
        reply_stream.flush()


if __name__ == "__main__":
    main()
