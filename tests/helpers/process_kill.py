"""Starts a run, kills it or its worker after a delay, and lists the resulting problems."""

import subprocess
import time
from contextlib import suppress

import psutil
from helpers.cli_runner import COMMAND, CommandResult, build_environment, list_surviving_processes

RUN_ARGV = ["run", "--backend", "ort-cpu", "-k", "narrow/vocoder and replay/f32 and not scenario"]
WORKER_MODULE = "ttsconform.runners.isolation.worker"


def start_run(directory):
    """Start the run in `directory`, which also receives its temporary files."""
    return psutil.Popen(
        [*COMMAND, *RUN_ARGV],
        cwd=directory,
        env=build_environment(directory, TMPDIR=str(directory)),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def measure_run_seconds(directory):
    """Return the duration of an uninterrupted run."""
    start_time = time.monotonic()
    process = start_run(directory)
    output, _ = process.communicate()
    assert process.returncode == 0, output
    return time.monotonic() - start_time


def kill_after_delay(directory, target, delay_seconds):
    """Kill a new run's worker, if `target` is "worker", or else the run itself.

    Return whether the target was alive to be killed, and the list of problems.
    """
    process = start_run(directory)
    was_killed = False
    time.sleep(delay_seconds)
    with suppress(psutil.Error):
        for target_process in _find_target_processes(process, target):
            target_process.kill()
            was_killed = True
    output, _ = process.communicate(timeout=300)
    return was_killed, _list_problems(CommandResult(process.returncode, output, directory), target)


def _find_target_processes(process, target):
    if target == "worker":
        return [child for child in process.children() if WORKER_MODULE in child.cmdline()]
    return [process] if process.poll() is None else []


def _list_problems(result, target):
    directory = result.directory
    surviving_processes = list_surviving_processes(directory)
    is_finished = result.run["finished"]
    has_dashboard = (directory / "ttsconform-results/index.html").exists()
    conditions = {
        "an orphaned process": surviving_processes,
        "a traceback": "Traceback" in result.output,
        "a worker's scratch directory": list(directory.glob("ttsconform-*/node")),
        "a false verdict": result.get_verdicts() - {"pass", "noisy", "crash"},
        "an earlier run's dashboard": has_dashboard and not is_finished,
        "an unfinished run": target == "worker" and not is_finished,
        "exit status 0 for an unfinished run": result.exit_status == 0 and not is_finished,
    }
    return [problem for problem, is_present in conditions.items() if is_present]
