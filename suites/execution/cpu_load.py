"""Detects CPU load from programs other than the suite and its workers."""

import os
import time
from collections import deque
from contextlib import suppress

import psutil

from ttsconform.runners.cores import list_usable_cores
from ttsconform.runners.isolation.process import WorkerProcess

WINDOW_SECONDS = 0.3  # the kernel counts CPU time in ticks of 10 ms
BUSY_FRACTION = 0.2  # of the usable cores
BUSY_STATES = ("user", "nice", "system", "steal")


class CpuLoadMonitor:
    """Samples the CPU time of other programs."""

    def __init__(self) -> None:
        self._core_indices = list_usable_cores()
        self._worker_seconds: dict[psutil.Process, float] = {}  # CPU time when last seen alive
        self._samples: deque[tuple[float, float]] = deque(maxlen=512)  # (wall time, others' CPU time)
        self.record_sample()

    def record_sample(self) -> None:
        """Record a point at which a later window can start."""
        self._samples.append((time.monotonic(), self._read_other_seconds()))

    def was_busy(self) -> bool:
        """Whether there was other load since the latest sample that is at least one window old."""
        self.record_sample()
        end_time, end_seconds = self._samples[-1]
        for start_time, start_seconds in reversed(self._samples):
            if end_time - start_time >= WINDOW_SECONDS:
                busy_core_count = (end_seconds - start_seconds) / (end_time - start_time)
                return busy_core_count > BUSY_FRACTION * len(self._core_indices)
        return False

    def is_busy_now(self) -> bool:
        """Whether there is other load during a new window. Blocks for `WINDOW_SECONDS`."""
        self.record_sample()
        time.sleep(WINDOW_SECONDS)
        return self.was_busy()

    def _read_other_seconds(self) -> float:
        all_cores = psutil.cpu_times(percpu=True)
        cores = [all_cores[index] for index in self._core_indices if index < len(all_cores)]
        total_seconds = sum(getattr(core, state, 0.0) for core in cores for state in BUSY_STATES)
        return float(total_seconds) - self._read_worker_seconds() - time.process_time()

    def _read_worker_seconds(self) -> float:
        live_workers = [worker.process_info for worker in WorkerProcess.instances if worker.is_alive]
        for worker in live_workers:
            with suppress(psutil.Error):
                self._worker_seconds[worker] = sum(worker.cpu_times()[:4])
        live_seconds = sum(self._worker_seconds.get(worker, 0.0) for worker in live_workers)
        # A worker may exit before it is sampled. The system keeps its total, except on Windows.
        times = os.times()
        exited_seconds = times.children_user + times.children_system
        return max(sum(self._worker_seconds.values()), live_seconds + exited_seconds)
