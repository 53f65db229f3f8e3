"""Times each run of a loaded program, and compares its outputs with those of the first run."""

import time

import numpy as np

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.graph import Graph
from ttsconform.runners.isolation.messages import RunTiming
from ttsconform.runners.protocol import NO_NODE_INDEX, NodeCallback, Program

# A read has waited for the device if it exceeds a repeated read by more than all of these.
MIN_WAIT_SECONDS = 1e-3
MIN_WAIT_SECONDS_PER_BYTE = 1e-9  # covers the page faults of a new buffer
MIN_WAIT_FACTOR = 3
ASYNCHRONOUS_WAIT_COUNT = 3  # consecutive waits after which every read counts as part of its run

type Outputs = dict[str, Array]


class ReadWaitDetector:
    """Detects a runner whose `run` returns before the device has finished, so that `read` waits."""

    def __init__(self) -> None:
        self._consecutive_wait_count = 0

    def measure_wait_seconds(
        self, monitor: "ProgramMonitor", run_seconds: float, read_seconds: float
    ) -> float:
        """Return the part of `read_seconds` that belongs to the preceding run."""
        if self._consecutive_wait_count >= ASYNCHRONOUS_WAIT_COUNT:
            return read_seconds
        transfer_seconds = MIN_WAIT_SECONDS + MIN_WAIT_SECONDS_PER_BYTE * monitor.graph.output_bytes
        if read_seconds > max(run_seconds, transfer_seconds):
            start_time = time.perf_counter()
            monitor.read_outputs()
            repeated_seconds = time.perf_counter() - start_time
            wait_seconds = read_seconds - repeated_seconds
            if wait_seconds > max(transfer_seconds, MIN_WAIT_FACTOR * repeated_seconds):
                self._consecutive_wait_count += 1
                return wait_seconds
        self._consecutive_wait_count = 0
        return 0.0


class ProgramMonitor:
    """A loaded program, with the outputs of its first run on the current inputs."""

    def __init__(self, graph: Graph, program: Program, wait_detector: ReadWaitDetector) -> None:
        self.graph = graph
        self.program = program
        self.deviant_outputs: Outputs | None = None  # of the run that differed most from the first
        self._wait_detector = wait_detector
        self._first_outputs: Outputs | None = None
        self._max_deviation = 0.0

    def reset_comparison(self) -> None:
        """Forget the earlier runs, because the inputs have changed."""
        self._first_outputs = None
        self.deviant_outputs = None
        self._max_deviation = 0.0

    def read_outputs(self) -> Outputs:
        """Return the outputs of the last run. They may share memory with the engine."""
        dtype = None if self.graph.native_format else np.float32
        return {name: np.asarray(self.program.read(name), dtype) for name in self.graph.outputs}

    def time_run(self, entering: NodeCallback) -> RunTiming:
        """Run the program once. Its outputs are read and compared outside the timed interval."""
        start_time = time.perf_counter()
        submission_seconds = self.program.run(entering)
        run_end_time = time.perf_counter()
        entering(NO_NODE_INDEX)
        outputs = self.read_outputs()
        read_seconds = time.perf_counter() - run_end_time
        run_seconds = run_end_time - start_time
        is_deviant = self._compare_with_first_run(outputs)
        if wait_seconds := self._wait_detector.measure_wait_seconds(self, run_seconds, read_seconds):
            return RunTiming(run_seconds + wait_seconds, None, is_deviant)
        return RunTiming(run_seconds, submission_seconds, is_deviant)

    def _compare_with_first_run(self, outputs: Outputs) -> bool:
        """Return whether `outputs` differ from the first run's more than any earlier run's did."""
        if self._first_outputs is None:
            self._first_outputs = _copy_outputs(outputs)
            return False
        deviation = max(
            _compute_deviation(outputs[name], first) for name, first in self._first_outputs.items()
        )
        if deviation <= self._max_deviation:
            return False
        self._max_deviation = deviation
        self.deviant_outputs = _copy_outputs(outputs)
        return True


def _copy_outputs(outputs: Outputs) -> Outputs:
    return {name: values.copy() for name, values in outputs.items()}


def _compute_deviation(actual: Array, first: Array) -> float:
    """Return the largest difference relative to the peak of `first`; infinity for NaN or another shape."""
    if np.array_equal(actual, first):
        return 0.0
    if actual.shape != first.shape:
        return np.inf
    with np.errstate(all="ignore"):
        deviation = np.abs(np.subtract(actual, first, dtype=np.float64)).max() / np.abs(first).max()
    return float(np.nan_to_num(deviation, nan=np.inf, posinf=np.inf))
