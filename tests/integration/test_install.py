"""A copy that is installed from git works outside the checkout. test_example_project.py covers the wheel."""

import shutil

from helpers.cli_runner import run_cli
from helpers.installation import ROOT, copy_source, install_package, run_command

GIT_SETTINGS = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]


def test_run_works_from_an_installed_copy(tmp_path):
    source = copy_source(tmp_path)
    for argv in (["init"], ["add", "."], [*GIT_SETTINGS, "commit", "-m", "Source"]):
        run_command("git", *argv, cwd=source)
    scripts_directory = install_package(f"git+{source.as_uri()}", tmp_path)
    shutil.rmtree(source, ignore_errors=True)

    user_directory = tmp_path / "sömewhere else"
    user_directory.mkdir()
    (user_directory / "pytest.ini").write_text("[pytest]\naddopts = --no-such-option\n")
    (user_directory / "conftest.py").write_text("raise SystemExit('the user has tests of their own')")
    argv = ["run", "--backend", "ort-cpu", "-k", "narrow/talker_step/stage/step/replay"]
    completed = run_cli(user_directory, *argv, command=[str(scripts_directory / "ttsconform")])
    assert (completed.exit_status, completed.get_verdicts()) == (0, {"pass"}), completed.output
    assert (user_directory / "ttsconform-results/index.html").exists()
    (installed,) = scripts_directory.parent.glob("**/site-packages/ttsconform")
    assert not list(installed.rglob("*-pytest-*.pyc"))
    for pattern in ("*.spv", "*.c"):
        expected_names = {
            path.name for name in ("runners", "golden") for path in (ROOT / name).rglob(pattern)
        }
        assert {path.name for path in installed.rglob(pattern)} >= expected_names
