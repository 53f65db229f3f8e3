"""Records Piper and Kokoro through ONNX and SmolLM2 through PyTorch, and replays each on three backends.

    pip install transformers && python benchmarks/own_models.py -k replay/f32

Unknown options, such as -k, are passed to `ttsconform run`.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import published

from ttsconform.golden.foreign.onnx_model import record_onnx

DEFAULT_BACKENDS = ("torch-cpu", "ort-cpu", "vulkan")
RECORDERS = {
    "piper": lambda directory: record_onnx(*published.download_piper(), directory, "piper-onnx"),
    "kokoro": lambda directory: record_onnx(*published.download_kokoro(), directory, "kokoro"),
    "smollm2": published.record_smollm2,
}


def main() -> int:
    """Record and replay each model, and return the highest exit status of the runs."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", action="append", choices=RECORDERS, help="default: all")
    parser.add_argument("--backend", action="append", help=f"default: {', '.join(DEFAULT_BACKENDS)}")
    parser.add_argument("--out", type=Path, default=Path("build/own-models"))
    arguments, run_options = parser.parse_known_args()
    exit_statuses = []
    for model_name in arguments.model or RECORDERS:
        golden_directory = arguments.out / model_name / "golden"
        coverage = RECORDERS[model_name](golden_directory)
        print(f"{model_name}: {coverage}", flush=True)
        command = [sys.executable, "-m", "ttsconform.tools", "run"]
        for backend in arguments.backend or DEFAULT_BACKENDS:
            command += [f"--backend={backend}", f"--require={backend}"]
        command += [f"--golden={golden_directory}", f"--out={golden_directory.with_name('results')}"]
        exit_statuses.append(subprocess.call([*command, *run_options]))
    return max(exit_statuses)


if __name__ == "__main__":
    sys.exit(main())
