"""Run the `ttsconform` command as a user does, in a given working directory."""

import json
import os
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from io import StringIO
from pathlib import Path

import psutil

from ttsconform.tools.cli import main

COMMAND = [sys.executable, "-m", "ttsconform.tools"]
SINGLE_CASE_ID = "narrow/vocoder/gelu/decoder.upsample.0"
COMMAND_TIMEOUT_SECONDS = 900
PROCESS_EXIT_TIMEOUT_SECONDS = 3
RESULTS_DIRECTORY_NAME = "ttsconform-results"
TESTS_DIRECTORY = Path(__file__).parents[1]
# The stored tests/formats/expectations.toml refers to the backend name "planted".
ENTRY_POINTS = """\
[ttsconform.backends]
planted = helpers.injected_faults:BACKEND
twin = helpers.injected_faults:TWIN
"""


@dataclass
class CommandResult:
    """The exit status, combined stdout and stderr, and working directory of a finished command."""

    exit_status: int
    output: str
    directory: Path

    @property
    def run(self):
        """The decoded results.json that the command wrote."""
        path = self.directory / RESULTS_DIRECTORY_NAME / "results.json"
        return json.loads(path.read_text("utf-8"))

    def get_results(self, **fields):
        """Return the results whose JSON keys have the values in `fields`."""
        return [
            result
            for result in self.run["results"]
            if all(result[key] == value for key, value in fields.items())
        ]

    def get_verdicts(self, **fields):
        """Return the set of verdicts of the results that match `fields`."""
        return {result["verdict"] for result in self.get_results(**fields)}


def build_environment(directory, faults=None, **variables):
    """Return the environment of a command that runs in `directory`, with `variables` added.

    If `faults` is not None, the backends of injected_faults.py are registered by entry point,
    as a user's own backends would be.
    """
    variables["INJECTED_FAULTS_DIRECTORY"] = str(directory)
    if faults is not None:
        site_directory = directory / "site"
        metadata_directory = site_directory / "injected-1.dist-info"
        metadata_directory.mkdir(parents=True, exist_ok=True)
        (metadata_directory / "METADATA").write_text("Name: injected\nVersion: 1\n")
        (metadata_directory / "entry_points.txt").write_text(ENTRY_POINTS)
        search_paths = [str(site_directory), str(TESTS_DIRECTORY), os.environ.get("PYTHONPATH")]
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, search_paths))
        variables["INJECTED_FAULTS"] = json.dumps(faults)
    return os.environ | variables


def run_cli(directory, *argv, faults=None, command=COMMAND, **variables):
    """Run `command` with `argv` in a subprocess. `faults` and `variables` go to build_environment."""
    process = subprocess.run(
        [*command, *map(str, argv)],
        cwd=directory,
        env=build_environment(directory, faults, **variables),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=COMMAND_TIMEOUT_SECONDS,
    )
    return CommandResult(process.returncode, process.stdout, directory)


def run_cli_in_process(directory, *argv):
    """Run the command in this process, which saves the import time.

    Every command but `record` gets an --out from which CommandResult can read the results.
    """
    if argv[0] != "record":
        argv = (*argv, "--out", directory / RESULTS_DIRECTORY_NAME)
    output = StringIO()
    with redirect_stdout(output), redirect_stderr(output):
        exit_status = main([str(argument) for argument in argv])
    return CommandResult(exit_status, output.getvalue(), directory)


def list_surviving_processes(directory):
    """Return the processes that a command run in `directory` started and that are still alive."""
    processes = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("INJECTED_FAULTS_DIRECTORY") == str(directory):
                processes.append(process)
    _, alive = psutil.wait_procs(processes, timeout=PROCESS_EXIT_TIMEOUT_SECONDS)
    return alive
