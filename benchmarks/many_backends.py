"""Times `report`, `expect` and expectation matching at one size and at ten times that size."""

import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import msgspec

from ttsconform.suites.results.expectations import ExpectationIndex, read_expectations
from ttsconform.suites.results.schema import BackendInfo, Result, Run
from ttsconform.tools import cli

CASE_COUNT_PER_BACKEND = 10


def build_run(backend_count: int, case_count: int) -> Run:
    """Return a run in which every case is wrong."""
    backends = [BackendInfo(name=f"backend-{index}") for index in range(backend_count)]
    results = [
        Result(id=f"m/s/op/{index}", backend=backend.name, model="m", stage="s", op="op", verdict="wrong")
        for backend in backends
        for index in range(case_count)
    ]
    return Run(results=results, backends=backends, finished=True)


def measure_cpu_seconds(function: Callable[[], object]) -> float:
    """Return the CPU time of one call, with its output discarded."""
    start_seconds = time.process_time()
    with redirect_stdout(StringIO()):
        function()
    return time.process_time() - start_seconds


def measure_size(directory: Path, count: int) -> dict[str, float]:
    """Return the time of each kind of work, for `count` expectations and a tenth as many backends."""
    many_backends = build_run(count // 10, CASE_COUNT_PER_BACKEND)
    many_cases = build_run(1, count)
    (directory / "backends.json").write_bytes(msgspec.json.encode(many_backends))
    (directory / "cases.json").write_bytes(msgspec.json.encode(many_cases))
    expectations_path = directory / f"{count}.toml"

    def match_expectations() -> None:
        index = ExpectationIndex(read_expectations(expectations_path))
        for result in many_cases.results:
            index.apply_to(result, engine_version="")
        index.list_stale_messages(many_cases)

    report_argv = ["report", str(directory / "backends.json"), "--out", str(directory / "report")]
    expect_argv = ["expect", str(directory / "cases.json"), "--file", str(expectations_path)]
    return {
        "`report`, 200 and 2,000 backends": measure_cpu_seconds(lambda: cli.main(report_argv)),
        "`expect`, 2,000 and 20,000 entries": measure_cpu_seconds(lambda: cli.main(expect_argv)),
        "reading and matching those": measure_cpu_seconds(match_expectations),
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        _, small, large = (measure_size(Path(temporary_directory), count) for count in (10, 2_000, 20_000))
    for label, seconds in small.items():
        print(f"| {label} | {seconds:.2f} s | {large[label]:.2f} s |")
