"""Checks a finished run against what its options demanded, beyond the verdicts of its cases."""

from collections.abc import Iterator

from ttsconform.suites.api import RunConfig
from ttsconform.suites.results.baseline import list_regressions
from ttsconform.suites.results.budgets import list_unused_budgets
from ttsconform.suites.results.real_time import list_real_time_failures
from ttsconform.suites.results.run_status import is_conclusive
from ttsconform.suites.results.schema import BackendInfo, Run


def list_unmet_requirements(run: Run, run_config: RunConfig) -> list[str]:
    """Return a message for each option of `run_config` that `run` does not satisfy."""
    options = run_config.options
    messages = [*_list_missing_backends(run, run_config)]
    if options.requires_gpu:
        messages += _list_software_devices(run, run_config)
    if options.required_names:
        messages += list_unused_budgets(run_config.budgets, run)
    if options.requires_real_time:
        messages += list_real_time_failures(run)
    if run_config.baseline:
        messages += list_regressions(run_config.baseline, run)
    return messages


def _list_missing_backends(run: Run, run_config: RunConfig) -> Iterator[str]:
    """Report each `--require` name with no conclusive result, and each `--backend` name that is absent."""
    for name, backend_names in run_config.required_groups.items():
        infos = [info for info in run.backends if info.name in backend_names]
        has_result = any(result.backend in backend_names and is_conclusive(result) for result in run.results)
        if not has_result and not any(info.required for info in infos):  # else `list_run_failures` says it
            yield f"{name} is required and ran nothing.{_format_reasons(infos)}"
    for name, backend_names in run_config.selected_groups.items():
        infos = [info for info in run.backends if info.name in backend_names]
        if name not in run_config.required_groups and infos and all(info.unavailable for info in infos):
            reasons = _format_reasons(infos) if len(infos) > 1 else ""  # one is in its line of counts
            yield f"{name} was named with --backend, and could not run.{reasons}"


def _format_reasons(infos: list[BackendInfo]) -> str:
    return "".join(f" {info.name}: {info.unavailable}" for info in infos if info.unavailable)


def _list_software_devices(run: Run, run_config: RunConfig) -> list[str]:
    gpu_backend_names = {backend.name for backend in run_config.backends if backend.family != "cpu"}
    started = [info for info in run.backends if info.name in gpu_backend_names and not info.unavailable]
    if not started:
        return ["--require-gpu: no GPU backend ran"]
    return [
        f"{info.name}: --require-gpu, and {info.device} is a software device"
        for info in started
        if info.kind != "gpu"
    ]
