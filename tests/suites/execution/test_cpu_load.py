"""Distinguishing other programs' CPU load from the suite's own."""

import os
import time
from types import SimpleNamespace

import psutil
import pytest

from ttsconform.runners.backends import Backend
from ttsconform.runners.isolation.process import WorkerFailure
from ttsconform.runners.isolation.supervisor import Supervisor
from ttsconform.runners.registry import BUILT_IN_BACKENDS, select_backends
from ttsconform.suites.execution import cpu_load
from ttsconform.suites.execution.backend_context import BackendContext


@pytest.mark.parametrize("busy_program_count", [0, 1])
def test_a_worker_that_exits_before_it_is_sampled_is_not_other_load(monkeypatch, busy_program_count):
    def get_cpu_times(percpu):
        """One core that runs this process, its exited children and the busy programs: no parallel tests."""
        return [SimpleNamespace(user=sum(os.times()[:4]) + busy_program_count * time.monotonic())]

    monkeypatch.setattr(psutil, "cpu_times", get_cpu_times)
    monkeypatch.setattr(cpu_load, "list_usable_cores", lambda: [0])
    monitor = cpu_load.CpuLoadMonitor()
    backend = Backend("absent", "ttsconform.runners.torch:create", options={"kind": "rocm", "index": 99})
    with pytest.raises(WorkerFailure, match="ROCm"):
        Supervisor(backend, 10).describe()
    assert monitor.was_busy() == bool(busy_program_count)


class InitiallyBusyMonitor:
    def __init__(self, stays_busy):
        self.is_busy = True
        self.stays_busy = stays_busy

    def record_sample(self):
        pass

    def was_busy(self):
        return self.is_busy

    def is_busy_now(self):
        self.is_busy = self.stays_busy
        return self.is_busy


@pytest.mark.parametrize("stays_busy", [False, True])
def test_calibration_is_marked_unreliable_only_if_the_load_persists(stays_busy):
    (backend,) = select_backends("ort-cpu", BUILT_IN_BACKENDS)
    context = BackendContext(backend, [], InitiallyBusyMonitor(stays_busy), 10, None)
    assert context.calibration.flops_per_second > 0
    context.supervisor.stop()
    assert context.was_calibrated_under_load == stays_busy
