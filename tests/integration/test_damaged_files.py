"""Kills, a full disk, and files that are damaged or were stored by an earlier release."""

import json
import random
import subprocess
import sys
from pathlib import Path

import pytest
from helpers.cli_runner import COMMAND, run_cli
from helpers.process_kill import kill_after_delay, measure_run_seconds
from hypothesis import given, settings
from hypothesis import strategies as st

from ttsconform.fixtures.errors import InputError
from ttsconform.suites.results.budgets import read_budgets
from ttsconform.suites.results.expectations import read_expectations
from ttsconform.suites.results.reader import read_run
from ttsconform.suites.results.run_status import list_run_failures
from ttsconform.tools import cli

FORMATS = Path(__file__).parents[1] / "formats"
READERS = {"results-1.json": read_run, "expectations.toml": read_expectations, "budgets.toml": read_budgets}
requires_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and limits")


@requires_posix
def test_kills_at_random_moments_leave_no_process_or_corrupt_file(tmp_path):
    run_seconds = measure_run_seconds(tmp_path)
    rng = random.Random(1)
    outcomes = [
        kill_after_delay(tmp_path, target, rng.uniform(0.3, 0.8) * run_seconds)
        for target in ("run", "worker") * 2
    ]
    assert any(killed for killed, _ in outcomes)
    assert [errors for _, errors in outcomes] == [[]] * 4
    measure_run_seconds(tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize("argv", [["run", "--backend", "ort-cpu"], ["report", FORMATS / "results-1.json"]])
def test_a_full_disk_gets_a_message(tmp_path, argv):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / ("results.json" if "run" in argv else "index.html")).symlink_to("/dev/full")
    completed = run_cli(tmp_path, *argv, "--out", "out")
    assert completed.exit_status == 2
    assert "No space left" in completed.output
    assert "Traceback" not in completed.output


def test_collecting_imports_no_engine():
    code = (
        "import sys, pytest; pytest.main(['-m', 'backend', '--collect-only', '-qq']);"
        "print(sorted({'torch', 'onnxruntime', 'vulkan', 'ttsconform.suites.api'} & set(sys.modules)))"
    )
    text = subprocess.check_output([sys.executable, "-c", code], cwd=FORMATS.parents[1], text=True)
    assert text.splitlines()[-1] == "['ttsconform.suites.api']"


def test_stored_files_open_whole(tmp_path):
    stored = json.loads((FORMATS / "results-1.json").read_text("utf-8"))
    completed = subprocess.run([*COMMAND, "report", FORMATS / "results-1.json", "--out", tmp_path])
    merged = json.loads((tmp_path / "results.json").read_text("utf-8"))
    assert completed.returncode == 1
    for before, after in zip(stored["results"], merged["results"], strict=True):
        assert before == {key: after[key] for key in before}
    (expectation,) = read_expectations(FORMATS / "expectations.toml")
    (budget,) = read_budgets(FORMATS / "budgets.toml")
    assert sum(map(expectation.matches_verdict, read_run(FORMATS / "results-1.json").results)) == 1
    assert budget.get_limit_seconds(7) == 0.14
    assert budget.matches("vulkan", "m/vocoder/stage/x/replay/f32")


@pytest.mark.parametrize("name", READERS)
@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.floats(0, 1),
    st.integers(0, 40),
    st.binary(max_size=6) | st.sampled_from([b"[" * 9999, b"-1", b"\\ud800"]),
)
def test_damaged_files_get_only_clear_errors(tmp_path_factory, name, position, deleted_count, inserted):
    original = (FORMATS / name).read_bytes()
    file = tmp_path_factory.getbasetemp() / name
    offset = int(position * len(original))
    file.write_bytes(original[:offset] + inserted + original[offset + deleted_count :])
    try:
        READERS[name](file)
    except InputError as error:
        assert name in str(error)


def walk_entries(value):
    for key, child in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(child, dict | list):
            yield from walk_entries(child)


@pytest.mark.parametrize("seed", range(25))
def test_edge_values_in_results_never_break_the_report(tmp_path, seed):
    rng = random.Random(seed)
    run = json.loads((FORMATS / "results-1.json").read_text("utf-8"))
    edge_values = {
        float: [0.0, -1.0, 1e308],
        int: [0, -1, 2**62],
        list: [[]],
        bool: [True, False],
        str: ["", "\x00?"],
    }
    for container, key in list(walk_entries(run)):
        if key not in ("verdict", "state", "format", "results") and rng.random() < 0.2:
            container[key] = rng.choice(edge_values.get(type(container[key]), [container[key]]))
    (tmp_path / "odd.json").write_text(json.dumps(run))
    status = cli.main(["report", str(tmp_path / "odd.json"), "--out", str(tmp_path / "out")])
    assert status == 2 or status == int(bool(list_run_failures(read_run(tmp_path / "odd.json"))))
