"""The example in docs/runners.md, installed and run as the documentation describes."""

import shutil
import subprocess
import sys
from pathlib import Path

from helpers.cli_runner import run_cli

EXAMPLE_DIRECTORY = Path(__file__).parents[2] / "examples/runner"


def test_example_runner_installs_and_passes_supported_ops(tmp_path):
    source_directory = shutil.copytree(EXAMPLE_DIRECTORY, tmp_path / "runner")
    site_directory = tmp_path / "site"
    pip_options = ["--no-deps", "--no-build-isolation", "--no-index", "--target", site_directory]
    pip_command = [sys.executable, "-m", "pip", "install", *pip_options, source_directory]
    subprocess.run(pip_command, check=True, capture_output=True)
    argv = ["run", "--backend", "numpy", "-k", "narrow and replay and vocoder"]
    command = run_cli(tmp_path, *argv, PYTHONPATH=str(site_directory))
    assert command.exit_status == 0, command.output
    for op in ("linear", "rms_norm", "snake", "add"):
        assert "pass" in command.get_verdicts(op=op) <= {"pass", "noisy"}
    assert command.get_verdicts(op="conv1d") == command.get_verdicts(op=None) == {"unsupported"}
