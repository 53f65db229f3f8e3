"""Times each command as users call it, with its peak memory. Prints the table of docs/speed.md."""

import argparse
import os
import statistics
import sys
import tempfile
from pathlib import Path

import msgspec
from commands import ROOT, TTSCONFORM, CommandMeasurement, measure_command, replicate_results

from ttsconform.suites.results.reader import read_run

BACKENDS = ("ort-cpu", "torch-cpu", "vulkan")
SINGLE_CASE_ID = "qwen3-tts-narrow/vocoder/gelu/decoder.upsample.0"
SMALL_CASES = "narrow and replay and not stage and not scenario"


def print_row(work: str, target: str, measurement: CommandMeasurement, figure: str = "") -> None:
    status_text = f", exit status {measurement.exit_status}" if measurement.exit_status else ""
    figure = figure or f"{measurement.seconds:.{2 if measurement.seconds < 1 else 1}f} s"
    print(
        f"| {work} | {target} | {figure}{status_text} | {measurement.peak_bytes / 1e9:.2f} GB |", flush=True
    )


def measure_median(argv: list[object], directory: Path) -> CommandMeasurement:
    runs = [measure_command(argv, directory) for _ in range(3)]
    return min(
        runs, key=lambda measurement: abs(measurement.seconds - statistics.median(r.seconds for r in runs))
    )


def measure_smoke_tier(directory: Path) -> None:
    print_row("`ttsconform --help`", "0.3 s", measure_median([*TTSCONFORM, "--help"], directory))
    collect = [sys.executable, "-m", "pytest", ROOT / "suites", "-m", "backend", "--collect-only", "-qq"]
    print_row("collecting `pytest -m backend`", "2 s", measure_median(collect, directory))
    run = [*TTSCONFORM, "run", "--backend"]
    one = measure_median([*run, "ort-cpu", "-k", SINGLE_CASE_ID], directory)
    print_row("one case by its id, `ort-cpu`", "3 s", one)
    many = measure_median([*run, "ort-cpu", "-k", SMALL_CASES], directory)
    case_seconds = (many.seconds - one.seconds) / (len(many.run.results) - 1)
    print_row(
        "each further small op case, the engine's share included",
        "5 ms",
        many,
        f"{case_seconds * 1e3:.1f} ms",
    )
    for backend in BACKENDS:
        measurement = measure_command([*run, backend], directory)
        print_row(f"smoke tier, `{backend}`, {len(measurement.run.results)} cases", "20 s", measurement)


def measure_reports(directory: Path) -> None:
    """From the last run's results, copied under new ids."""
    run = read_run(directory / "ttsconform-results")
    for count in (2_000, 20_000):
        (directory / "many.json").write_bytes(msgspec.json.encode(replicate_results(run, count)))
        measurement = measure_command([*TTSCONFORM, "report", "many.json", "--out", "report"], directory)
        size = (directory / "report/index.html").stat().st_size / 1e6
        print_row(f"`report`, {count:,} results, a page of {size:.1f} MB", "5 s, 10 MB", measurement)


def measure_standard_tier(directory: Path, backends: list[str]) -> None:
    environment = os.environ | {"TTSCONFORM_CACHE": str(directory / "cache")}
    model = ["--tier", "standard", "--model", "qwen3-tts-0.6b"]
    print_row(
        "recording Qwen3-TTS 0.6B",
        "2 min",
        measure_command([*TTSCONFORM, "record", *model], directory, environment),
    )
    for backend in backends:
        measurement = measure_command(
            [*TTSCONFORM, "run", "--backend", backend, *model], directory, environment
        )
        print_row(
            f"its standard tier, `{backend}`, {len(measurement.run.results)} cases", "60 s, 8 GB", measurement
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--standard", nargs="*", default=list(BACKENDS), metavar="BACKEND")
    backends = parser.parse_args().standard
    print("| Work | Target | Measured | Peak memory |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as temporary_directory:
        measure_smoke_tier(Path(temporary_directory))
        measure_reports(Path(temporary_directory))
        if backends:
            measure_standard_tier(Path(temporary_directory), backends)


if __name__ == "__main__":
    main()
