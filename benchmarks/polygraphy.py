"""From an ONNX file to a verdict on every node, on ONNX Runtime: ttsconform against Polygraphy.

    pip install polygraphy && python benchmarks/polygraphy.py

Polygraphy has no oracle, so it marks all outputs, saves one run, and compares a second run with that. It
logs errors only, which is its fastest setting. Memory is the peak sum over a command's processes.
"""

import argparse
import os
import resource
import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import published
from commands import TTSCONFORM, measure_command

SAMPLE_INTERVAL_SECONDS = 0.05
MODEL_DOWNLOADERS = {"piper": published.download_piper, "kokoro": partial(published.download_kokoro, speed=2)}
POLYGRAPHY_PATH = str(Path(sys.executable).with_name("polygraphy"))
CONVERT_INPUTS_CODE = """
import numpy, polygraphy.json
polygraphy.json.save_json([dict(numpy.load("inputs.npz"))], "inputs.json")
"""


class ResourceUsage(NamedTuple):
    """The wall-clock time, CPU time and peak memory of a command."""

    seconds: float
    cpu_seconds: float
    peak_bytes: int

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s ({self.cpu_seconds:.1f} s of CPU), {self.peak_bytes / 1e6:,.0f} MB"


def get_children_cpu_seconds() -> float:
    """Return the user and system time of this process's finished descendants."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure_usage(command: list[str], directory: Path, verdict_marker: str = "") -> ResourceUsage:
    """Measure a command, which must succeed or print `verdict_marker` to show that it reached a verdict."""
    start_cpu_seconds = get_children_cpu_seconds()
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
    result = measure_command(command, directory, environment, SAMPLE_INTERVAL_SECONDS)
    has_verdict = bool(verdict_marker) and verdict_marker in result.output
    if result.exit_status != 0 and not has_verdict:
        sys.exit(f"{' '.join(command)} failed:\n{result.output[-3000:]}")
    return ResourceUsage(result.seconds, get_children_cpu_seconds() - start_cpu_seconds, result.peak_bytes)


def benchmark_model(model_name: str, phonemes: str, directory: Path) -> str:
    """Measure both tools on one model, and return a Markdown table row."""
    model_path, inputs = MODEL_DOWNLOADERS[model_name](phonemes)
    np.savez(directory / "inputs.npz", **inputs)
    subprocess.run(
        [sys.executable, "-c", CONVERT_INPUTS_CODE], cwd=directory, check=True, capture_output=True
    )
    options = ["--inputs", "inputs.npz", "--backend", "ort-cpu", "--no-timing"]
    usages = [measure_usage([*TTSCONFORM, "check", str(model_path), *options], directory)]
    command = [POLYGRAPHY_PATH, "run", str(model_path), "--onnxrt", "--onnx-outputs", "mark", "all"]
    command += ["--load-inputs", "inputs.json", "--verbosity", "error"]
    usages.append(measure_usage([*command, "--save-outputs", "golden.json"], directory))
    # Polygraphy reports a mismatch for the outputs of Piper's random nodes.
    usages.append(measure_usage([*command, "--load-outputs", "golden.json"], directory, "Accuracy Summary"))
    return f"| {model_name} | {' | '.join(map(str, usages))} |"


def main() -> None:
    """Print the comparison as a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="append", choices=MODEL_DOWNLOADERS, help="default: both")
    parser.add_argument(
        "--sentence", action="store_true", help="instead of one word; slow, and for Kokoro very large"
    )
    arguments = parser.parse_args()
    phonemes = published.SENTENCE_PHONEMES if arguments.sentence else published.WORD_PHONEMES
    print("| model | ttsconform | Polygraphy, saving | Polygraphy, comparing |")
    print("|---|---|---|---|")
    for model_name in arguments.model or MODEL_DOWNLOADERS:
        with TemporaryDirectory() as directory:
            print(benchmark_model(model_name, phonemes, Path(directory)), flush=True)


if __name__ == "__main__":
    main()
