"""Repeats the smoke tier, and compares the verdicts and each sweep's predicted and measured times."""

import argparse
import statistics
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from commands import ROOT, TTSCONFORM, measure_command

from ttsconform.runners.cores import list_usable_cores
from ttsconform.suites.checks.growth import predict_seconds
from ttsconform.suites.checks.roofline import MIN_CEILING_SECONDS
from ttsconform.suites.results.schema import FAILING_VERDICTS, Run

sys.path.append(str(ROOT / "tests"))
from helpers.cli_runner import build_environment

QUADRATIC_CASE_ID = "0.6b/vocoder/conv_transpose1d/decoder.decoder.4.block.1.conv/ladder"


@contextmanager
def run_busy_processes(count: int) -> Iterator[None]:
    processes = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()


def compute_prediction_ratios(run: Run) -> Iterator[float]:
    """Yield predicted over measured time, for each non-negligible point that has two before it."""
    for result in run.results:
        points = [(r.length, r.time_ms) for r in result.sweep_points if r.state == "measured" and r.time_ms]
        for index in range(2, len(points) if result.op else 0):
            if points[index - 1][1] > MIN_CEILING_SECONDS * 1e3:
                yield predict_seconds(points[:index], points[index][0]) / points[index][1]


def format_accuracy(errors: list[float]) -> str:
    if not errors:
        return "no point was predicted"
    low_count = sum(error < 1 / 1.5 for error in errors)
    high_count = sum(error > 1.5 for error in errors)
    return (
        f"{len(errors) - low_count - high_count} of {len(errors)} predictions within 1.5x, "
        f"{low_count} lower, {high_count} higher; "
        f"from {min(errors):.2f}x to {max(errors):.2f}x, median {statistics.median(errors):.2f}x"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=30)
    parser.add_argument("--backend", default="ort-cpu")
    parser.add_argument("--loaded", action="store_true", help="keep each core busy with another process")
    arguments = parser.parse_args()
    verdicts: dict[str, Counter[str]] = defaultdict(Counter)
    errors: list[float] = []
    red_run_count = 0
    busy_process_count = len(list_usable_cores()) if arguments.loaded else 0
    with tempfile.TemporaryDirectory() as temporary_directory, run_busy_processes(busy_process_count):
        for number in range(1, arguments.runs + 1):
            measurement = measure_command(
                [*TTSCONFORM, "run", "--backend", arguments.backend], Path(temporary_directory)
            )
            run = measurement.run
            if measurement.exit_status:
                red_run_count += 1
            errors += compute_prediction_ratios(run)
            print(
                f"run {number}: {measurement.seconds:.0f} s, {dict(Counter(r.verdict for r in run.results))}"
            )
            for result in run.results:
                verdicts[result.id][result.verdict] += 1
                if result.verdict in FAILING_VERDICTS or (result.verdict == "noisy" and not arguments.loaded):
                    print(f"  {result.id}: {result.verdict}: {result.message}", flush=True)
        environment = build_environment(Path(temporary_directory), {"conv_transpose1d": "quadratic"})
        injected = measure_command(
            [*TTSCONFORM, "run", "--backend", "planted", "-k", QUADRATIC_CASE_ID],
            Path(temporary_directory),
            environment,
        )
        quadratic = injected.run
    changed_case_count = sum(len(counts) > 1 for counts in verdicts.values())
    print(
        f"{red_run_count} of {arguments.runs} runs were red; "
        f"{changed_case_count} of {len(verdicts)} cases changed their verdict"
    )
    print(f"Healthy sweeps: {format_accuracy(errors)}")
    verdict = quadratic.results[0].verdict
    quadratic_accuracy = format_accuracy(list(compute_prediction_ratios(quadratic)))
    print(f"An injected quadratic op is {verdict}: {quadratic_accuracy}")
    return int(bool(red_run_count) or verdict != "slow" or (changed_case_count > 0 and not arguments.loaded))


if __name__ == "__main__":
    sys.exit(main())
