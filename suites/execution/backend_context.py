"""The state of one backend during a run: its worker, its device and that device's rates."""

import os
import platform
import re
from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path

from ttsconform.fixtures.ops.graph import Graph
from ttsconform.fixtures.ops.precision import Contract
from ttsconform.runners.backends import Backend
from ttsconform.runners.isolation.process import WorkerFailure
from ttsconform.runners.isolation.supervisor import Supervisor
from ttsconform.runners.protocol import Description
from ttsconform.runners.registry import VULKAN_BACKEND
from ttsconform.suites.checks.latency_check import LatencyLimits
from ttsconform.suites.checks.roofline import Ceiling, DeviceRates
from ttsconform.suites.checks.workload_timing import WorkloadTiming
from ttsconform.suites.execution.calibration import (
    Calibration,
    DeviceCalibrator,
    calibrate_host,
    measure_best_seconds,
)
from ttsconform.suites.execution.contract_probe import ContractProbe
from ttsconform.suites.execution.cpu_load import CpuLoadMonitor
from ttsconform.suites.results.budgets import Budget

DESKTOP_WATCHDOG_SECONDS = 2.0
MAX_REFERENCE_SLOWDOWN = 1.5
REFERENCE_ATTEMPT_COUNT = 3
MAX_CALIBRATION_ATTEMPTS = 3
MAX_COPY_SLOWDOWN = 4


class BackendContext:
    """One backend in a run. `all_contexts` holds every backend of the run, this one included."""

    def __init__(
        self,
        backend: Backend,
        all_contexts: Sequence["BackendContext"],
        load_monitor: CpuLoadMonitor,
        timeout_seconds: float,
        watchdog_seconds: float | None,
        budgets: Sequence[Budget] = (),
        skips_timing: bool = False,
    ) -> None:
        self.backend = backend
        self.supervisor = Supervisor(backend, timeout_seconds)
        self.calibrator = DeviceCalibrator(self.supervisor)
        self.contract_probe = ContractProbe(self.supervisor)
        self.budgets = budgets
        self.skips_timing = skips_timing
        self.was_calibrated_under_load = False
        self._all_contexts = all_contexts
        self._load_monitor = load_monitor
        self._requested_watchdog_seconds = watchdog_seconds

    @cached_property
    def start_failure(self) -> WorkerFailure | None:
        """Why the first worker did not start. The first access waits for that worker."""
        try:
            self.supervisor.describe()
        except WorkerFailure as failure:
            return failure
        return None

    @property
    def description(self) -> Description:
        """The runner's description. Raises WorkerFailure if the backend did not start."""
        return self.supervisor.describe()

    @property
    def is_host(self) -> bool:
        return not self.description.device

    @property
    def device_name(self) -> str:
        return self.description.device or _describe_host_processor()

    @property
    def device_key(self) -> str:
        """Equal for one card under CUDA or ROCm and under Vulkan, whose drivers add a suffix."""
        return re.sub(r"\s*\([^()]*\)$", "", self.description.device)

    @property
    def watchdog_seconds(self) -> float | None:
        if self._requested_watchdog_seconds:
            return self._requested_watchdog_seconds
        return DESKTOP_WATCHDOG_SECONDS if self.description.kind == "gpu" else None

    def list_other_contexts(self) -> list["BackendContext"]:
        """Return the run's other backends that started."""
        return [
            context for context in self._all_contexts if context is not self and not context.start_failure
        ]

    def is_sibling(self, other: "BackendContext") -> bool:
        """Whether `other` is the same engine on the same device, or on the host when this is a GPU."""
        is_related = other.device_key == self.device_key or (self.description.kind == "gpu" and other.is_host)
        return is_related and other.description.engine == self.description.engine

    @cached_property
    def calibration(self) -> Calibration:
        """This backend's own rates. Measured again after transient load, which would mark the whole run."""
        if self.skips_timing and self.is_host:  # the rates then only scale timeouts
            return calibrate_host()
        for _ in range(MAX_CALIBRATION_ATTEMPTS):
            self.start_load_window()
            calibration = self.calibrator.calibrate_device(self.is_host)
            self.was_calibrated_under_load = self.was_busy()
            if (
                self.calibrator.failures
                or not self.was_calibrated_under_load
                or self._load_monitor.is_busy_now()
            ):
                break
        return calibration

    @cached_property
    def _device_calibrations(self) -> list[Calibration]:
        peers = [other for other in self.list_other_contexts() if other.device_key == self.device_key]
        peer_calibrations = [peer.calibration for peer in peers]
        calibrations = [self.calibration, *peer_calibrations]
        has_vulkan_peer = any(each.backend.factory == VULKAN_BACKEND.factory for each in (self, *peers))
        if self.description.kind == "gpu" and not has_vulkan_peer:
            calibrations += self._calibrate_vulkan_runner()
        # Even an integrated GPU shares the host's memory, so one that copies far slower is at fault.
        copy_rate = self.calibration.bytes_per_second
        is_slow_gpu = (
            self.description.kind == "gpu"
            and 0 < MAX_COPY_SLOWDOWN * copy_rate < calibrate_host().bytes_per_second
        )
        if self.is_host or is_slow_gpu:
            calibrations.append(calibrate_host())
        return calibrations

    def _calibrate_vulkan_runner(self) -> list[Calibration]:
        """Measure our own kernels on this GPU, so that a uniformly slow engine does not set its own rates."""
        reference = BackendContext(
            VULKAN_BACKEND, [], self._load_monitor, self.supervisor.timeout_seconds, None
        )
        try:
            if reference.start_failure or reference.device_key != self.device_key:
                return []
            return [reference.calibrator.calibrate_device(is_host=False)]
        finally:
            reference.supervisor.stop()

    def get_rates(self, true_f32: bool = True) -> DeviceRates | None:
        """Return the best rates on this device. `true_f32` excludes others' rates on narrower operands."""
        flops_per_second = max(
            calibration.flops_per_second
            for calibration in self._device_calibrations
            if calibration.is_true_f32 or not true_f32 or calibration is self.calibration
        )
        bytes_per_second = max(calibration.bytes_per_second for calibration in self._device_calibrations)
        if not (flops_per_second and bytes_per_second):
            return None
        return DeviceRates(flops_per_second, bytes_per_second, self.calibration.launch_seconds)

    def get_latency_limits(self, case_id: str = "") -> LatencyLimits:
        """Return the device's rates and the budgets that match `case_id`."""
        return LatencyLimits(
            f32_rates=self.get_rates(),
            best_rates=self.get_rates(true_f32=False),
            budgets=[budget for budget in self.budgets if budget.matches(self.backend.name, case_id)],
            was_calibrated_under_load=self.was_calibrated_under_load,
        )

    def get_ceiling(
        self, graph: Graph, has_true_widths: bool, contracts: Sequence[Contract] = ()
    ) -> Ceiling | None:
        """Return the roofline ceiling of `graph` on this device."""
        return self.get_latency_limits().get_roofline_ceiling(graph, has_true_widths, contracts)

    def get_blocking_seconds(self, timing: WorkloadTiming) -> float:
        """Return the time that a safety limit applies to: one submission, or with no watchdog one run."""
        return timing.submission_seconds if self.watchdog_seconds else timing.warm_seconds

    def start_load_window(self) -> None:
        """Wait for the worker to start, then begin the window that `was_busy` reports on."""
        self.supervisor.get_worker()
        self._load_monitor.record_sample()

    def was_busy(self) -> bool:
        """Whether other programs used the CPU during the current load window."""
        return self._load_monitor.was_busy()

    def detect_contention(self) -> bool:
        """Whether the device is now slower than when it was calibrated, or it is a CPU with other load."""
        self.start_load_window()
        if self.description.kind == "cpu" and self._load_monitor.is_busy_now():
            return True
        reference = self.calibration.reference_benchmark
        if not reference:
            return False
        return all(
            measure_best_seconds(self.supervisor, reference.workload)
            > MAX_REFERENCE_SLOWDOWN * reference.seconds
            for _ in range(REFERENCE_ATTEMPT_COUNT)
        )


@cache
def _describe_host_processor() -> str:
    name = platform.processor() or platform.machine()
    cpuinfo_path = Path("/proc/cpuinfo")
    if cpuinfo_path.exists():
        match = re.search(r"^model name\s*: (.+)", cpuinfo_path.read_text(), re.MULTILINE)
        name = match[1] if match else name
    return f"{name}, {os.cpu_count()} cores"
