"""Turns a case and a backend into one result."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Self
from zlib import crc32

from filelock import FileLock
from threadpoolctl import threadpool_limits

from ttsconform.fixtures.ops.precision import Contract
from ttsconform.runners.backends import Backend
from ttsconform.runners.cores import list_usable_cores
from ttsconform.runners.isolation.process import WorkerFailure
from ttsconform.suites.api.result_builder import add_measurements, build_result
from ttsconform.suites.cases.case_types import Case
from ttsconform.suites.cases.tiers import Tier
from ttsconform.suites.checks.verdict import CheckResult
from ttsconform.suites.checks.workload_timing import WorkloadTiming
from ttsconform.suites.execution.backend_context import BackendContext
from ttsconform.suites.execution.case_executor import CaseExecutor
from ttsconform.suites.execution.cpu_load import CpuLoadMonitor
from ttsconform.suites.execution.measurements import CaseMeasurements
from ttsconform.suites.results.budgets import Budget
from ttsconform.suites.results.schema import BackendInfo, CalibrationFailure, Result
from ttsconform.suites.run_options import DEFAULT_TIMEOUT_SECONDS

MAX_ORACLE_THREAD_COUNT = 4


class ConformanceRun:
    """Runs cases on `backends`, each in its own worker process. Use it as a context manager.

    Runs that share a `lock_directory` time one case at a time on each device.
    """

    def __init__(
        self,
        backends: Sequence[Backend],
        tier: Tier,
        *,
        timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS,
        watchdog_seconds: float | None = None,
        budgets: Sequence[Budget] = (),
        skips_timing: bool = False,
        lock_directory: Path | None = None,
    ) -> None:
        self._resources = ExitStack()
        self._lock_directory = lock_directory or Path(
            self._resources.enter_context(tempfile.TemporaryDirectory(prefix="ttsconform-locks-"))
        )
        load_monitor = CpuLoadMonitor()
        contexts: list[BackendContext] = []
        for backend in backends:
            context = BackendContext(
                backend, contexts, load_monitor, timeout_seconds, watchdog_seconds, budgets, skips_timing
            )
            self._resources.callback(context.supervisor.stop)
            contexts.append(context)
        self._executors = {context.backend.name: CaseExecutor(context, tier) for context in contexts}
        self._active_context: BackendContext | None = None
        # Idle BLAS threads spin, and the oracle's would take cores from the op that is being timed.
        thread_count = max(1, min(MAX_ORACLE_THREAD_COUNT, len(list_usable_cores()) // 4))
        self._resources.enter_context(threadpool_limits(thread_count))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop every worker."""
        self._resources.close()

    def run_case(self, backend_name: str, case: Case) -> Result:
        """Run `case` on the named backend, and return its verdict with the figures behind it."""
        executor = self._executors[backend_name]
        context = executor.context
        self._activate_context(context)
        if start_failure := context.start_failure:
            check_result = CheckResult("worker", start_failure.verdict, str(start_failure))
            return build_result(backend_name, case, [check_result], start_failure.output)
        measurements = self._execute_case(executor, case)
        limits = None
        if measurements.timings and not context.skips_timing:
            sibling_timings = self._measure_siblings(context, case) if case.has_true_widths else {}
            limits = replace(context.get_latency_limits(case.id), sibling_timings=sibling_timings)
        if limits and not measurements.has_failure:
            with self._create_device_lock(context):
                executor.check_latency(case, measurements, limits)
        worker_output = measurements.worker_failure.output if measurements.worker_failure else ""
        result = build_result(backend_name, case, measurements.check_results, worker_output)
        add_measurements(result, case, measurements, limits)
        return result

    def get_contracts(self, backend_name: str, case: Case) -> list[Contract]:
        """Return each node's contract in the last workload that `case` ran on the named backend."""
        return self._execute_case(self._executors[backend_name], case).contracts

    def describe_backend(self, backend_name: str) -> BackendInfo:
        """Return the backend's engine, device and measured rates, or why it is unavailable."""
        context = self._executors[backend_name].context
        if context.start_failure:
            return BackendInfo(name=backend_name, unavailable=str(context.start_failure))
        description = context.description
        rates = None
        with suppress(WorkerFailure):  # a lost device has no rates, and its cases report the loss
            rates = context.get_rates()
        return BackendInfo(
            name=backend_name,
            engine=description.engine,
            version=description.version,
            device=context.device_name,
            kind=description.kind,
            driver=description.driver,
            precision=description.precision,
            watchdog_s=context.watchdog_seconds,
            gflops=round(rates.flops_per_second / 1e9, 1) if rates else None,
            gbytes_per_s=round(rates.bytes_per_second / 1e9, 1) if rates else None,
            calibration_failures=[
                CalibrationFailure(op, failure.verdict, str(failure))
                for op, failure in context.calibrator.failures.items()
            ],
        )

    def list_peer_backends(self, backend_name: str) -> list[str]:
        """Return the backends whose times affect the named backend's ceilings."""
        context = self._executors[backend_name].context
        return [
            other.backend.name
            for other in context.list_other_contexts()
            if other.device_key == context.device_key or context.is_sibling(other)
        ]

    def _activate_context(self, context: BackendContext) -> None:
        """Start all workers together, since engines import slowly; later, stop each one that is done."""
        if not self._active_context:
            for executor in self._executors.values():
                executor.context.supervisor.launch_worker()
            context.list_other_contexts()  # waits for them, so that no import overlaps a timing
        elif self._active_context is not context:
            self._active_context.supervisor.stop()
        self._active_context = context

    def _create_device_lock(self, context: BackendContext) -> FileLock:
        device = "cpu"
        if context.description.kind != "cpu":
            device = f"{context.device_key}{context.backend.options.get('index') or 0}"
        return FileLock(self._lock_directory / f"{crc32(device.encode())}.lock")

    def _execute_case(self, executor: CaseExecutor, case: Case) -> CaseMeasurements:
        with self._create_device_lock(executor.context):
            return executor.execute_case(case)

    def _measure_siblings(self, context: BackendContext, case: Case) -> dict[str, list[WorkloadTiming]]:
        sibling_timings = {}
        for other in context.list_other_contexts():
            if context.is_sibling(other) and case.is_offered_by(other.backend):
                measurements = self._execute_case(self._executors[other.backend.name], case)
                if measurements.value_check and not measurements.value_check.problem:
                    sibling_timings[other.backend.name] = measurements.timings
        return sibling_timings
