"""Times a workload on a backend."""

from collections.abc import Sequence

from ttsconform.runners.isolation.messages import RunTiming
from ttsconform.suites.cases.workload import Workload
from ttsconform.suites.checks.roofline import compute_roofline_seconds
from ttsconform.suites.checks.workload_timing import WorkloadTiming
from ttsconform.suites.execution.backend_context import BackendContext

WARM_RUN_COUNT = 10
WARM_SECONDS = 0.01
REPEATED_WARM_SECONDS = 0.1
TIMEOUT_ROOFLINE_FACTOR = 200
TIMEOUT_SECONDS_PER_NODE = 0.02


def time_first_run(context: BackendContext, workload: Workload) -> WorkloadTiming:
    """Load `workload` and run it once. It stays loaded."""
    contracts = context.supervisor.load(workload.graph, workload.sources, workload.mode)
    (run,) = context.supervisor.run(extra_timeout_seconds=get_extra_timeout_seconds(context, workload))
    return WorkloadTiming(
        workload,
        contracts,
        cold_seconds=run.seconds,
        warm_seconds=run.seconds,
        submission_seconds=_get_submission_seconds(run),
        peak_bytes=run.peak_bytes,
    )


def time_first_checked_run(context: BackendContext, workload: Workload) -> WorkloadTiming:
    """Like `time_first_run`, with the contracts that probes detect instead of the loosest declared."""
    timing = time_first_run(context, workload)
    extra_seconds = get_extra_timeout_seconds(context, workload)
    timing.contracts = context.contract_probe.detect_contracts(workload.graph, workload.mode, extra_seconds)
    return timing


def time_warm_runs(context: BackendContext, timing: WorkloadTiming, seconds: float = WARM_SECONDS) -> None:
    """Run the loaded workload for up to `seconds`, and keep the best times in `timing`."""
    run_count = int(WARM_RUN_COUNT * seconds / WARM_SECONDS)
    runs = context.supervisor.run(run_count, seconds, get_extra_timeout_seconds(context, timing.workload))
    timing.warm_seconds = min(timing.warm_seconds, *(run.seconds for run in runs))
    timing.submission_seconds = min(timing.submission_seconds, *map(_get_submission_seconds, runs))
    # A stage that reports no submissions consists of many, so its total says nothing of the longest.
    is_single_node = len(timing.workload.graph.nodes) == 1
    submission_times = [
        _get_submission_seconds(run) for run in runs if is_single_node or run.submission_seconds
    ]
    timing.worst_submission_seconds = max([timing.worst_submission_seconds, *submission_times])
    if any(run.is_deviant for run in runs):
        timing.unchecked_outputs.append(context.supervisor.read(is_deviant=True))


def repeat_timing(context: BackendContext, timing: WorkloadTiming) -> None:
    """Reload the workload, and measure its warm time for longer."""
    time_first_run(context, timing.workload)
    timing.unchecked_outputs.append(context.supervisor.read())
    time_warm_runs(context, timing, REPEATED_WARM_SECONDS)


def restart_worker(context: BackendContext) -> None:
    """Replace the worker by one that has initialized its libraries and has run no case."""
    context.supervisor.stop()
    context.start_load_window()
    context.calibrator.warm_up_worker()


def repeat_cold_timing(
    context: BackendContext, timing: WorkloadTiming, earlier_timings: Sequence[WorkloadTiming]
) -> None:
    """Measure the first call again, in a new worker that has run the workloads of `earlier_timings`."""
    restart_worker(context)
    for earlier in earlier_timings:
        time_first_run(context, earlier.workload)
    timing.cold_seconds = min(timing.cold_seconds, time_first_run(context, timing.workload).cold_seconds)
    timing.unchecked_outputs.append(context.supervisor.read())


def get_extra_timeout_seconds(context: BackendContext, workload: Workload) -> float:
    """Return the time that one run of `workload` may take beyond the base timeout."""
    rates = context.get_rates()
    roofline_seconds = compute_roofline_seconds(workload.graph, rates) if rates else 0.0
    return TIMEOUT_ROOFLINE_FACTOR * roofline_seconds + TIMEOUT_SECONDS_PER_NODE * len(workload.graph.nodes)


def _get_submission_seconds(run: RunTiming) -> float:
    return run.seconds if run.submission_seconds is None else run.submission_seconds
