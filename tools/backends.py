"""`ttsconform backends`: list the backends that can run here, and how to install the others."""

import argparse

from ttsconform.runners.isolation.process import WorkerFailure
from ttsconform.runners.isolation.supervisor import Supervisor
from ttsconform.runners.registry import list_backends
from ttsconform.suites.plugin.options import add_ggml_option
from ttsconform.suites.run_options import DEFAULT_TIMEOUT_SECONDS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's options to `parser`."""
    add_ggml_option(parser.add_argument)


def main(arguments: argparse.Namespace) -> int:
    """Start every backend, and print one line with the status of each."""
    backends = list_backends(arguments.ggml_lib)
    name_width = max(len(backend.name) for backend in backends)
    supervisors = [Supervisor(backend, DEFAULT_TIMEOUT_SECONDS) for backend in backends]
    for supervisor in supervisors:
        supervisor.launch_worker()  # the workers import their engines in parallel
    for supervisor in supervisors:
        status, details = _query_status(supervisor)
        supervisor.stop()
        print(f"{supervisor.backend.name:<{name_width}}  {status:<7}  {details}")
    if not arguments.ggml_lib:
        print(f"{'ggml-*':<{name_width}}  not-run  pass --ggml-lib with the directory of your ggml build")
    return 0


def _query_status(supervisor: Supervisor) -> tuple[str, str]:
    """Return "found" and the backend's description, or the verdict and the message of its failure."""
    try:
        description = supervisor.describe()
    except WorkerFailure as failure:
        return failure.verdict, str(failure)
    device = description.device or "the CPU"
    return "found", f"{description.engine} {description.version} on {device}; {description.precision}"
