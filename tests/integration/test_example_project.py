"""The example project, outside the checkout, against a built wheel."""

import re
import shutil
from pathlib import Path

import pytest
from helpers.cli_runner import run_cli
from helpers.installation import build_wheel, copy_source, install_package

EXAMPLE_DIRECTORY = Path(__file__).parents[2] / "examples/project"
FEW_CASES = ("-k", "(narrow and snake and replay) or (tanh and loud) or test_own")


@pytest.fixture(scope="module")
def scripts_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("installation")
    return install_package(build_wheel(copy_source(directory)), directory)


@pytest.fixture
def project(tmp_path):
    directory = shutil.copytree(EXAMPLE_DIRECTORY, tmp_path / "project")
    (directory / "tests/test_own.py").write_text(
        "import pytest\ndef test_own(): pass\n@pytest.mark.backend\ndef test_own_marked(): pass"
    )
    # The project's own option has the name of one of ours.
    (directory / "conftest.py").write_text("def pytest_addoption(parser): parser.addoption('--model')")
    return directory


@pytest.fixture
def run_pytest(scripts_directory):
    command = [str(scripts_directory / "python"), "-m", "pytest"]
    return lambda directory, *argv, **variables: run_cli(
        directory, *argv, command=command, PYTHONPATH="", **variables
    )


def test_the_marker_runs_the_declared_ops_beside_the_projects_tests(project, run_pytest):
    completed = run_pytest(project, "-m", "backend", "--model", "project-model")
    assert completed.exit_status == 0, completed.output
    assert {result["op"] for result in completed.get_results()} == {"snake", "tanh"}
    assert completed.get_verdicts(expected=False) == {"pass"}
    assert "test_own.py" in completed.output


def test_a_run_with_no_conformance_case_prints_and_writes_nothing(project, run_pytest):
    for argv in ([], ["-m", "backend", "-k", "test_own"]):
        completed = run_pytest(project, "-q", *argv)
        assert completed.exit_status == 0, completed.output
        assert "ttsconform" not in completed.output
    assert not (project / "ttsconform-results").exists()


def test_a_project_without_the_table_is_unchanged_unless_it_names_the_suite(tmp_path, run_pytest):
    (tmp_path / "test_own.py").write_text("import sys\ndef test_own(): assert 'numpy' not in sys.modules")
    assert run_pytest(tmp_path, "-p", "no:hypothesispytest").exit_status == 0
    argv = [
        "--pyargs",
        "ttsconform.suites",
        "--ttsconform-backend=ort-cpu",
        "-k",
        "narrow and clamp and replay",
    ]
    assert run_pytest(tmp_path, *argv).get_verdicts() == {"pass"}


def test_a_printed_node_id_reruns_from_a_subdirectory(project, run_pytest):
    (project / "expectations.toml").write_text("")
    completed = run_pytest(project / "tests", "-m", "backend", "-n", "2", *FEW_CASES)
    assert completed.exit_status == 1, completed.output
    assert (project / "ttsconform-results/index.html").exists()
    node_id = re.search(r"^FAILED (\S+)", completed.output, re.MULTILINE)[1]
    assert "1 failed in" in run_pytest(project / "tests", node_id).output


def test_a_failure_of_the_projects_own_is_not_called_green(project, run_pytest):
    (project / "tests/test_own.py").write_text(
        "import pytest\n@pytest.mark.backend\ndef test_own(): assert 0"
    )
    completed = run_pytest(project, "-m", "backend", *FEW_CASES)
    assert completed.exit_status == 1
    assert "The conformance cases passed. Failures in other tests: 1" in completed.output
    assert "GREEN" not in completed.output


def test_the_command_reads_the_table_and_reports_an_upgrade(project, scripts_directory):
    options = {"command": [str(scripts_directory / "ttsconform")], "PYTHONPATH": ""}
    listed = run_cli(project / "tests", "run", "--list", *FEW_CASES, **options).output.splitlines()
    assert run_cli(project, "run", "--out", "before", *FEW_CASES, **options).exit_status == 0
    completed = run_cli(
        project, "run", "--baseline", "before", *FEW_CASES, MY_ENGINE_VERSION="1.1", **options
    )
    assert listed == [f"my-engine {result['id']}" for result in completed.get_results()]
    assert completed.get_verdicts() == {"pass"}
    texts = [
        (project / "ttsconform-results" / name).read_text("utf-8") for name in ("summary.md", "index.html")
    ]
    for text in (completed.output, *texts):
        assert "my-engine 1.0 → my-engine 1.1. Fixed: 1." in text
    assert run_cli(project, "--version", **options).output.startswith("ttsconform 0.")
    # The expectation is for release 1.0 alone.
    (project / "my_engine.py").write_text((project / "my_engine.py").read_text().replace("np.tanh", "np.sin"))
    assert run_cli(project, "run", *FEW_CASES, MY_ENGINE_VERSION="1.1", **options).exit_status == 1
