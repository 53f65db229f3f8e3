"""The supervisor: it runs one backend in a worker process, and replaces the worker after a hang or crash."""

from collections.abc import Mapping
from types import NoneType

import numpy as np

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.graph import Graph, Node, Spec
from ttsconform.fixtures.ops.precision import Contract
from ttsconform.fixtures.ops.sources import Seeded, Source, materialize_tensor
from ttsconform.runners.backends import Backend
from ttsconform.runners.isolation import messages
from ttsconform.runners.isolation.messages import Request, RunTiming
from ttsconform.runners.isolation.process import WorkerFailure, WorkerProcess
from ttsconform.runners.protocol import Description, MemoryUsage

START_TIMEOUT_SECONDS = 180.0  # allows for importing an engine with a cold disk cache
LOAD_TIMEOUT_FACTOR = 6  # a request that may compile kernels gets this multiple of a run's timeout
MIN_LOAD_BYTES_PER_SECOND = 20e6
MIN_READ_BYTES_PER_SECOND = 100e6


class Supervisor:
    """A proxy for the runner of `backend`, with `timeout_seconds` as the base timeout of each request.

    Requests raise WorkerFailure. The first request after a fatal failure starts a new worker.
    """

    def __init__(self, backend: Backend, timeout_seconds: float) -> None:
        self.backend = backend
        self.timeout_seconds = timeout_seconds
        self._worker: WorkerProcess | None = None
        self._description: Description | None = None
        self._is_starting = False
        self._is_first_run = False  # of the loaded graph
        self._needs_device_check = False  # set when a worker dies
        self._permanent_failure: WorkerFailure | None = None
        self._loaded_graphs: list[Graph] = []
        self.declared_contracts: list[list[Contract]] = []  # of each node of the last load, strictest first

    def launch_worker(self) -> None:
        """Start a worker if there is none, without waiting for it to be ready."""
        if self._worker or self._permanent_failure:
            return
        if reason := self.backend.get_unavailable_reason():
            self._permanent_failure = WorkerFailure("not-run", reason)
            return
        self._worker = WorkerProcess()
        self._is_starting = True
        self._worker.send_request(messages.CreateRunner(self.backend.factory, self.backend.options))

    def get_worker(self) -> WorkerProcess:
        """Return a ready worker, starting one if necessary. A failure to start is permanent."""
        self.launch_worker()
        if self._worker and self._is_starting:
            self._finish_start(self._worker)
        if self._permanent_failure:
            raise self._permanent_failure.with_traceback(None)
        assert self._worker
        return self._worker

    def describe(self) -> Description:
        """Return the runner's description. Only the first call needs a worker."""
        if not self._description:
            self.get_worker()
        assert self._description
        return self._description

    def stop(self) -> None:
        """Kill the worker. The next request starts a new one."""
        if self._worker:
            self._worker.kill()
        self._worker = None

    def load(
        self, graph: Graph, sources: Mapping[str, Source], mode: str = "", *, keep_loaded: bool = False
    ) -> list[Contract]:
        """Load `graph` with the inputs and weights in `sources`, and return each node's loosest contract.

        `mode` is one of `Backend.modes`. `keep_loaded` keeps the previous graph on the device for `resume`.
        """
        self.get_worker()  # first, because a new worker's device check loads graphs of its own
        if not keep_loaded:
            self._loaded_graphs.clear()
        self._is_first_run = True
        leaf_bytes = sum(spec.nbytes for spec in graph.leaves.values())
        transfer_seconds = (
            graph.tensor_bytes if graph.native_format else leaf_bytes
        ) / MIN_LOAD_BYTES_PER_SECOND
        timeout_seconds = LOAD_TIMEOUT_FACTOR * self.timeout_seconds + transfer_seconds
        request = messages.LoadGraph(graph, {name: sources[name] for name in graph.leaves}, mode, keep_loaded)
        self.declared_contracts = self._call_worker(request, list[list[Contract]], timeout_seconds, "loading")
        self._loaded_graphs.append(graph)
        return [candidates[-1] for candidates in self.declared_contracts]

    def resume(self) -> None:
        """Close the current graph, and return to the one that `keep_loaded` preserved."""
        self._loaded_graphs.pop()
        self._call_worker(messages.ResumeProgram(), NoneType, self.timeout_seconds, "closing a graph")

    def query_memory(self) -> MemoryUsage:
        """Return the worker's host and device memory usage."""
        request = messages.QueryMemory()
        return self._call_worker(request, MemoryUsage, self.timeout_seconds, "measuring its memory")

    def write(self, sources: Mapping[str, Source]) -> None:
        """Replace the values of the loaded graph's inputs that `sources` names."""
        request = messages.WriteInputs(dict(sources))
        self._call_worker(request, NoneType, self.timeout_seconds, "writing inputs")

    def run(
        self, count: int = 1, max_seconds: float = 0, extra_timeout_seconds: float = 0
    ) -> list[RunTiming]:
        """Run the loaded graph at least once and up to `count` times, until the runs total `max_seconds`.

        `extra_timeout_seconds` extends the timeout for a large workload.
        """
        timeout_seconds = self.timeout_seconds
        if self._is_first_run and self.backend.compiles_on_first_run:
            timeout_seconds *= LOAD_TIMEOUT_FACTOR
        self._is_first_run = False
        read_seconds = count * self._loaded_graphs[-1].output_bytes / MIN_READ_BYTES_PER_SECOND
        timeout_seconds += max_seconds + read_seconds + extra_timeout_seconds
        request = messages.RunProgram(count, max_seconds)
        return self._call_worker(request, list[RunTiming], timeout_seconds, "running")

    def read(self, *, is_deviant: bool = False) -> dict[str, Array]:
        """Return the outputs of the last run by name; with `is_deviant`, of the last run flagged so."""
        self._call_worker(messages.ReadOutputs(is_deviant), NoneType, self.timeout_seconds, "reading results")
        with (self.get_worker().scratch_directory / messages.OUTPUTS_FILE_NAME).open("rb") as file:
            return {name: np.load(file) for name in self._loaded_graphs[-1].outputs}

    def _finish_start(self, worker: WorkerProcess) -> None:
        self._is_starting = False
        try:
            self._description = worker.receive_reply(Description, START_TIMEOUT_SECONDS, "starting")
            if self._needs_device_check:
                self._verify_device()
        except WorkerFailure as failure:
            self.stop()
            self._permanent_failure = failure
            if self._needs_device_check:
                message = f"the device did not recover after an earlier case: {failure}"
                is_cpu = self._description is not None and self._description.kind == "cpu"
                if is_cpu and failure.verdict == "crash":  # a CPU cannot be lost: the engine is at fault
                    message = f"the runner also fails on small known cases: {failure}"
                    self._permanent_failure = WorkerFailure("crash", message, failure.output)
                else:
                    self._permanent_failure = WorkerFailure("device-lost", message, failure.output)

    def _call_worker[T](
        self, request: Request, reply_type: type[T], timeout_seconds: float, activity: str
    ) -> T:
        worker = self.get_worker()
        worker.send_request(request)
        try:
            return worker.receive_reply(reply_type, timeout_seconds, activity)
        except WorkerFailure:
            if not worker.is_alive:
                self._worker = None
                self._needs_device_check = True
            raise

    def _verify_device(self) -> None:
        """Raise WorkerFailure unless the device computes a small `add` or `mul` correctly.

        One correct result is enough, because the other op may be the one that killed the previous worker.
        """
        spec = Spec((4, 8))
        source = Seeded(1, spread=0.5, kind="signs")
        operand = materialize_tensor(source, spec)
        last_failure = WorkerFailure("device-lost", "it returned wrong values for small known cases")
        for op, expected in (("add", operand + operand), ("mul", operand * operand)):
            graph = Graph({"a": spec, "b": spec}, {}, (Node(op, ("a", "b"), "y"),), ("y",))
            try:
                self._needs_device_check = False
                self.load(graph, {"a": source, "b": source})
                self.run()
                if np.array_equal(self.read()["y"], expected):
                    return
            except WorkerFailure as failure:
                if failure.verdict == "unsupported":
                    return  # the runner responds, and no stronger check is available
                last_failure = failure
        self._needs_device_check = True
        raise last_failure
