"""Measures a device's matrix product rate, copy rate and launch cost, from which ceilings are derived."""

import timeit
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from ttsconform.fixtures.ops.graph import Graph, Node, Spec
from ttsconform.runners.cores import list_usable_cores
from ttsconform.runners.isolation.process import FATAL_VERDICTS, WorkerFailure
from ttsconform.runners.isolation.supervisor import Supervisor
from ttsconform.suites.cases.workload import Workload, estimate_work
from ttsconform.suites.checks.value_check import measure_sample_error

MATMUL_SIZES = (128, 256, 512, 1024, 2048, 4096)
COPY_ROW_COUNTS = (16, 2048)  # rows of 64 KiB: the larger copy moves 256 MiB, which exceeds any cache
COPY_ROW_LENGTH = 16384
MAX_MATMUL_SECONDS = 0.04
MAX_COPY_SECONDS = 1.0
TIMED_RUN_COUNT = 20
TIMED_SECONDS = 0.02
MAX_LOW_PRECISION_SPEEDUP = 10
# No device reaches these.
MAX_FLOPS_PER_SECOND = 4e15
MAX_BYTES_PER_SECOND = 2e13


class Benchmark(NamedTuple):
    """A workload whose output was correct, and its best time."""

    workload: Workload
    seconds: float
    is_true_f32: bool  # False if the contract allowed narrower operands

    def predict_seconds(self, workload: Workload) -> float:
        """Return the time of `workload` at this benchmark's rate."""
        return self.seconds * estimate_work(workload.graph) / estimate_work(self.workload.graph)


@dataclass
class Calibration:
    """A backend's measured rates. A rate is zero if it could not be measured."""

    flops_per_second: float = 0.0
    is_true_f32: bool = True
    bytes_per_second: float = 0.0
    launch_seconds: float = 0.0
    reference_benchmark: Benchmark | None = None  # rerun to tell a slow op from a contended device


class DeviceCalibrator:
    """Runs the benchmarks on one backend. `failures` holds the first hang or crash of each op."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self.failures: dict[str, WorkerFailure] = {}

    def calibrate_device(self, is_host: bool) -> Calibration:
        """Measure each rate as the better of two ops, so that one slow op cannot set its own ceiling.

        With `is_host`, `calibrate_host` gives the copy rate and the second matrix product rate.
        """
        calibration = Calibration()
        for build_matmul in (_build_linear, _build_pointwise_convolution):
            sizes = MATMUL_SIZES[:2] if is_host and calibration.flops_per_second else MATMUL_SIZES
            if benchmark := self._run_benchmark(map(build_matmul, sizes), MAX_MATMUL_SECONDS):
                _update_matmul_rate(calibration, benchmark)
        launch_times = []
        for build_copy in (_build_scale, _build_clamp):
            copies = (
                [] if is_host else [build_copy(row_count, COPY_ROW_LENGTH) for row_count in COPY_ROW_COUNTS]
            )
            if benchmark := self._run_benchmark(copies, MAX_COPY_SECONDS):
                copy_rate = 2 * benchmark.workload.graph.output_bytes / benchmark.seconds
                calibration.bytes_per_second = max(calibration.bytes_per_second, copy_rate)
            if benchmark := self._run_benchmark([build_copy(1, 16)], 0):
                launch_times.append(benchmark.seconds)
        calibration.launch_seconds = min(launch_times, default=0.0)
        return calibration

    def warm_up_worker(self) -> None:
        """Initialize a new worker's libraries, as calibration did in the first, so that no op pays for it."""
        for build_matmul in (_build_linear, _build_pointwise_convolution):
            self._run_benchmark([build_matmul(MATMUL_SIZES[1])], 0)

    def _run_benchmark(self, workloads: Iterable[Workload], max_seconds: float) -> Benchmark | None:
        """Time the largest of `workloads` that is predicted to take under `max_seconds`."""
        supervisor = self._supervisor
        benchmark = None
        try:
            for workload in workloads:
                op = workload.graph.nodes[0].op
                if op in self.failures or (benchmark and benchmark.predict_seconds(workload) > max_seconds):
                    break
                (contract,) = supervisor.load(workload.graph, workload.sources)
                supervisor.run()
                runs = supervisor.run(TIMED_RUN_COUNT, TIMED_SECONDS) + supervisor.run()
                benchmark = Benchmark(workload, min(run.seconds for run in runs), contract.operand == "f32")
            if not benchmark:
                return None
            output = supervisor.read()["y"]
        except WorkerFailure as failure:
            if failure.verdict in FATAL_VERDICTS:
                self.failures[op] = failure.with_traceback(None)
            return None
        # A kernel that omits work, or is not waited for, would inflate the rate and lower every ceiling.
        work = benchmark.workload.graph.compute_work(benchmark.workload.graph.nodes[0])
        min_seconds = max(work.flops / MAX_FLOPS_PER_SECOND, work.nbytes / MAX_BYTES_PER_SECOND)
        if benchmark.seconds < min_seconds or measure_sample_error(benchmark.workload, contract, output) > 1:
            return None
        return benchmark


@cache
def calibrate_host() -> Calibration:
    """Measure numpy's rates, so that a CPU engine that is slow at everything does not set its own."""
    matrix = np.ones((768, 768), np.float32)
    with threadpool_limits(len(list_usable_cores())):
        matmul_seconds = min(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=4))
    # One thread: the copy rate of several varies twofold between runs, and verdicts would follow it.
    source, target = np.ones((2, 2**25), np.float32)
    copy_seconds = min(timeit.repeat(lambda: np.copyto(target, source), number=1, repeat=4))
    return Calibration(
        flops_per_second=2 * len(matrix) ** 3 / matmul_seconds,
        bytes_per_second=(source.nbytes + target.nbytes) / copy_seconds,
    )


def measure_best_seconds(supervisor: Supervisor, workload: Workload) -> float:
    """Load `workload` and return its best warm time."""
    supervisor.load(workload.graph, workload.sources)
    supervisor.run()
    return min(run.seconds for run in supervisor.run(TIMED_RUN_COUNT, TIMED_SECONDS))


def _update_matmul_rate(calibration: Calibration, benchmark: Benchmark) -> None:
    rate = estimate_work(benchmark.workload.graph) / benchmark.seconds
    # A rate in another precision replaces the first only if the first op is grossly slow.
    min_speedup = 1 if benchmark.is_true_f32 == calibration.is_true_f32 else MAX_LOW_PRECISION_SPEEDUP
    if rate > min_speedup * calibration.flops_per_second:
        calibration.flops_per_second = rate
        calibration.is_true_f32 = benchmark.is_true_f32
        calibration.reference_benchmark = benchmark


def _build_workload(op: str, shapes: dict[str, tuple[int, ...]], **attrs: float) -> Workload:
    inputs = {name: Spec(shape) for name, shape in shapes.items()}
    weights = {"weight": inputs.pop("weight")} if "weight" in inputs else {}
    return Workload(Graph(inputs, weights, (Node(op, tuple(shapes), "y", attrs),), ("y",)))


def _build_linear(size: int) -> Workload:
    return _build_workload("linear", {"x": (size, size), "weight": (size, size)})


def _build_pointwise_convolution(size: int) -> Workload:
    attrs = {"stride": 1, "dilation": 1, "groups": 1, "pad_left": 0, "pad_right": 0}
    return _build_workload("conv1d", {"x": (size, size), "weight": (size, size, 1)}, **attrs)


def _build_scale(row_count: int, row_length: int) -> Workload:
    return _build_workload("scale", {"x": (row_count, row_length)}, factor=0.5)


def _build_clamp(row_count: int, row_length: int) -> Workload:
    return _build_workload("clamp", {"x": (row_count, row_length)}, low=-1, high=1)
