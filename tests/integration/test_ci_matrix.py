"""Lints the workflows and the action, and runs their scripts locally as a matrix of jobs."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import yaml

from ttsconform.fixtures.errors import InputError
from ttsconform.suites.results.reader import read_run
from ttsconform.tools.report.overview import build_overview

ROOT = Path(__file__).parents[2]
ACTION = yaml.safe_load((ROOT / "action.yml").read_text("utf-8"))
JOBS = yaml.safe_load((ROOT / ".github/workflows/conformance.yml").read_text("utf-8"))["jobs"]
VENDORS = ("nvidia", "amd", "intel")
CASE_FILTER = "rms_norm and replay"

requires_posix = pytest.mark.skipif(
    os.name != "posix", reason="runs the steps as a Linux or macOS runner does"
)


def find_program(name):
    path = shutil.which(name)
    if path is None:
        pytest.skip(f"needs {name}")
    return path


def test_workflows_pass_actionlint():
    workflows = sorted((ROOT / ".github/workflows").glob("*.yml"))
    command = [find_program("actionlint"), "-config-file", ".github/actionlint.yaml", *workflows]
    completed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert completed.returncode == 0, completed.stdout + completed.stderr


def test_action_scripts_pass_shellcheck_and_contain_no_expression():
    for script in filter(None, (step.get("run") for step in ACTION["runs"]["steps"])):
        assert "${{" not in script
        subprocess.run([find_program("shellcheck"), "--shell=bash", "-"], input=script.encode(), check=True)


def test_self_hosted_jobs_are_disabled_by_default_and_for_forks():
    assert tuple(name for name, job in JOBS.items() if "self-hosted" in job["runs-on"]) == VENDORS
    for name in VENDORS:
        assert JOBS[name]["if"] == (
            f"vars.{name.upper()}_PYTHON != '' && (github.event_name != 'pull_request'"
            " || github.event.pull_request.head.repo.full_name == github.repository)"
        )


def test_report_job_requires_every_job():
    hosted = [job["name"] for job in JOBS["hosted"]["strategy"]["matrix"]["include"]]
    assert (
        find_step(JOBS["report"], "merge")["env"]["JOBS"]
        == f"{' '.join(hosted)} ${{{{ steps.wait.outputs.gpu-jobs }}}}"
    )
    assert all(f'"{name}"' in find_step(JOBS["report"], "wait")["run"] for name in VENDORS)


@requires_posix
def test_report_requires_a_job_whose_runner_is_offline_and_does_not_wait_for_it(tmp_path):
    states = "nvidia completed success\namd queued null\nintel completed skipped"
    script = f"gh() {{ echo '{states}'; }}\n{find_step(JOBS['report'], 'wait')['run']}"
    variables = {"MAX_QUEUE_SECONDS": "0", "GITHUB_OUTPUT": str(tmp_path / "output")}
    assert start_script(script, tmp_path, variables).wait(10) == 0
    assert (tmp_path / "output").read_text() == "gpu-jobs=nvidia amd \n"
    assert JOBS["report"]["needs"] == "hosted"


def test_action_leaves_the_callers_path_unchanged():
    assert find_step(ACTION["runs"], "python")["with"]["update-environment"] is False


def find_step(job, step_id):
    return next(step for step in job["steps"] if step.get("id") == step_id)


def start_script(script, directory, variables):
    """Start `script` in `directory` as GitHub starts a `shell: bash` step."""
    directory.mkdir(exist_ok=True)
    runner_variables = {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "RUNNER_TEMP": str(directory),
        "GITHUB_STEP_SUMMARY": str(directory / "step-summary.md"),
    }
    command = [find_program("bash"), "--noprofile", "--norc", "-eo", "pipefail", "-c", script]
    return psutil.Popen(command, cwd=directory, env=os.environ | runner_variables | variables)


class ActionJob:
    """One use of the action, on a runner of its own. The package is installed already."""

    def __init__(self, root, name, backends, **inputs):
        defaults = {key: value.get("default", "") for key, value in ACTION["inputs"].items()}
        self.inputs = defaults | {"name": name, "backends": backends} | inputs
        self.temp_directory = root / name
        self.artifact_directory = Path(self.expand_expressions(ACTION["runs"]["steps"][-1]["with"]["path"]))
        self.results_path = Path(self.expand_expressions(ACTION["outputs"]["results"]["value"]))

    def expand_expressions(self, text):
        values = {f"inputs.{key}": value for key, value in self.inputs.items()} | {
            "runner.temp": self.temp_directory,
            "inputs.python || steps.python.outputs.python-path": sys.executable,
        }
        return re.sub(r"\$\{\{ (.+?) }}", lambda match: str(values[match[1]]), text)

    def start_step(self, step_id):
        step = find_step(ACTION["runs"], step_id)
        variables = {key: self.expand_expressions(value) for key, value in step["env"].items()}
        return start_script(step["run"], self.temp_directory, variables)

    def finish_job(self, download_directory):
        assert self.start_step("summarise").wait() == 0
        shutil.copytree(self.artifact_directory, download_directory, dirs_exist_ok=True)
        return (self.temp_directory / "step-summary.md").read_text("utf-8")

    def is_in_progress(self):
        try:
            run = read_run(self.results_path)
        except InputError:  # not yet created, or read during a write
            return False
        return bool(run.results and run.running)


def kill_running_job(job):
    process = job.start_step("test")
    while True:
        assert process.poll() is None, "the job ended before it could be killed"
        if job.is_in_progress():
            process_tree = [process, *process.children(recursive=True)]
            for member in process_tree:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
            psutil.wait_procs(process_tree, timeout=10)
            return
        time.sleep(0.02)


def run_merge_job(root, required_jobs):
    status = start_script(
        find_step(JOBS["report"], "merge")["run"], root / "report", {"JOBS": required_jobs}
    ).wait()
    return status, {card.name: card for card in build_overview([read_run(root / "report/dashboard")]).cards}


@requires_posix
def test_merged_report_shows_passed_killed_and_missing_jobs(tmp_path):
    download_directory = tmp_path / "report/jobs"
    for name, backend in (("linux", "ort-cpu"), ("lavapipe", "vulkan")):
        job = ActionJob(tmp_path, name, backend, select=CASE_FILTER)
        status = job.start_step("test").wait()
        if reason := read_run(job.results_path).backends[0].unavailable:
            pytest.skip(reason)
        assert status == 0
        assert "Green: 1 of 1" in job.finish_job(download_directory)
    assert run_merge_job(tmp_path, "linux lavapipe  ")[0] == 0

    pytest.importorskip("torch")
    killed = ActionJob(tmp_path, "macos", "torch-cpu")
    kill_running_job(killed)
    assert "Unfinished" in killed.finish_job(download_directory)

    status, cards = run_merge_job(tmp_path, "linux windows macos lavapipe")
    assert status == 1
    states = {name: card.state.removesuffix(" with gaps") for name, card in cards.items()}
    assert states == {
        "ort-cpu": "Passed",
        "vulkan": "Passed",
        "torch-cpu": "Unfinished",
        "windows": "Missing",
    }
    assert cards["torch-cpu"].run.results
    assert cards["torch-cpu"].run.running == read_run(killed.results_path).running
    assert "Red: 2 of 4" in (tmp_path / "report/step-summary.md").read_text("utf-8")


@requires_posix
def test_job_without_a_results_file_is_missing(tmp_path):
    assert "Missing" in ActionJob(tmp_path, "amd", "vulkan").finish_job(tmp_path / "downloads")
    status, cards = run_merge_job(tmp_path, "amd")
    assert (status, cards["amd"].state) == (1, "Missing")


@requires_posix
def test_one_job_runs_two_backends_in_parallel(tmp_path):
    for module_name in ("xdist", "torch", "onnxruntime"):
        pytest.importorskip(module_name)
    job = ActionJob(tmp_path, "both", "ort-cpu torch-cpu", select=CASE_FILTER, processes="2")
    assert job.start_step("test").wait() == 0
    assert "Green: 2 of 2" in job.finish_job(tmp_path / "downloads")
