"""What a comparison with a baseline says."""

from pathlib import Path

from msgspec.structs import replace

from ttsconform.suites.results.baseline import list_changes, list_regressions
from ttsconform.suites.results.reader import read_run
from ttsconform.suites.results.schema import Accuracy, BackendInfo, Result, Run
from ttsconform.suites.results.upgrade_report import describe_comparison

RESULTS_DIRECTORY = Path(__file__).parents[3] / "docs/results"


def build_run(version, **fields):
    result = Result(id="m/s/op", backend="b", model="m", stage="s", op="op", verdict="pass", **fields)
    return Run(results=[result], backends=[BackendInfo(name="b", engine="engine", version=version)])


def read_cuda_run(file_name):
    run = read_run(RESULTS_DIRECTORY / file_name)
    results = [replace(result, backend="cuda") for result in run.results if "cuda" in result.backend]
    return replace(run, results=results)


def test_a_would_hang_that_became_slow_has_improved():
    before = read_cuda_run("ggml-0.3.16.json")
    after = read_cuda_run("ggml-0.3.38.json")
    kinds = {
        (change.before.verdict, change.after.verdict): change.kind
        for change in list_changes(before, after)
        if change.after and change.before.verdict != "pass" and "accurate" not in change.kind
    }
    assert kinds["would-hang", "slow"] == "improved"
    assert kinds["crash", "pass"] == "fixed"
    assert not any("would-hang" in message for message in list_regressions(before, after))


def test_a_busy_run_names_both_versions_the_uncompared_times_and_the_other_changes():
    before = build_run("1.26", time_ms=1, busy=True, accuracy=Accuracy(0.1, 0.1, 9), peak_bytes=2**31)
    after = build_run("1.32", time_ms=9, accuracy=Accuracy(0.1, 0.3, 9), peak_bytes=2**29)
    (line,) = describe_comparison(before, after, list_changes(before, after))
    assert line.startswith(
        "b: engine 1.26 → engine 1.32. Less accurate: 1, less peak memory: 1. 0 of 1 times"
    )
