"""Checks published ONNX files, for false alarms or with an injected fault at each float op type.

python benchmarks/onnx_files.py
python benchmarks/onnx_files.py --model kokoro --word --faults
"""

import argparse
import os
import sys
from collections import Counter, defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import published
from commands import ROOT

from ttsconform.fixtures.native.onnx.segments import Segment, walk_calls
from ttsconform.golden.foreign.onnx_model import record_onnx
from ttsconform.golden.store import Golden, open_golden
from ttsconform.runners.backends import Backend
from ttsconform.runners.ort.native import run_unoptimized
from ttsconform.runners.registry import list_backends, select_backends
from ttsconform.suites.api import ConformanceRun
from ttsconform.suites.cases.case_types import Case
from ttsconform.suites.cases.tiers import TIERS
from ttsconform.suites.native.onnx import generate_cases
from ttsconform.suites.native.onnx.recording import read_recording
from ttsconform.suites.results.schema import Result

TIMEOUT_SECONDS = 120
MODEL_DOWNLOADERS = {
    "kokoro": published.download_kokoro,
    "kokoro-int8": partial(published.download_kokoro, file_name="onnx/model_quantized.onnx"),
    "ljspeech": published.download_piper,
    "john": partial(published.download_piper, voice="en/en_US/john/medium/en_US-john-medium.onnx"),
    "cori": partial(published.download_piper, voice="en/en_GB/cori/high/en_GB-cori-high.onnx"),
}
SENTENCES = (
    "Yes.",
    "Is anyone there?",
    "The train leaves at seven.",
    "Please close the window behind you.",
    "She sells fresh bread on Thursdays.",
    "What a strange noise that engine makes!",
    "Turn left, then take the second exit.",
    "Nobody measured the depth of the river.",
    "Forty two people joined the choir last autumn.",
    "Although it rained all morning, the match began on time.",
)


def convert_to_phonemes(text: str) -> str:
    """Return the IPA of `text`, by Piper's phonemizer."""
    from piper.phonemize_espeak import EspeakPhonemizer

    return " ".join("".join(sentence) for sentence in EspeakPhonemizer().phonemize("en-us", text))


def run_cases(backend: Backend, cases: list[Case]) -> list[Result]:
    """Check the values of `cases` on `backend`."""
    with ConformanceRun([backend], TIERS["smoke"], skips_timing=True, timeout_seconds=TIMEOUT_SECONDS) as run:
        return [run.run_case(backend.name, case) for case in cases]


def count_false_alarms(golden: Golden, backend_name: str) -> None:
    """Print the verdict counts of a correct engine, and each case that did not pass."""
    (backend,) = select_backends(backend_name, list_backends())
    results = run_cases(backend, generate_cases(golden, TIERS["smoke"]))
    node_count = sum(result.call_count for result in results if result.op and result.verdict == "pass")
    verdict_counts = dict(Counter(result.verdict for result in results))
    print(f"{golden.manifest.model} on {backend_name}: {node_count:,} nodes pass; cases: {verdict_counts}")
    for result in results:
        if result.verdict != "pass":
            print(f"  {result.id}: {result.verdict}: {result.message} {result.diagnosis}")


def select_faulty_nodes(golden: Golden) -> dict[str, str]:
    """Return, for each op type, the middle one of its nodes whose first output is f32 and not all zero."""
    recording = read_recording(golden)

    def run_segment(segment: Segment) -> dict:
        return run_unoptimized(segment.proto.SerializeToString(), str(golden.directory), segment.feed)

    names = defaultdict(list)
    for call, outputs in walk_calls(recording.model, recording.feeds[0], run_segment):
        if outputs[0].dtype == np.float32 and outputs[0].any():
            names[call.op].append(call.node.name)
    return {op: op_names[len(op_names) // 2] for op, op_names in names.items()}


def count_named_faults(golden: Golden) -> None:
    """Give one node of each float op type a mild gain, and print which nodes the results name."""
    sys.path.append(str(ROOT / "tests"))
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)  # for the worker
    from helpers.onnx_support import FAULTY_BACKEND, MILD_GAIN

    faulty_names = select_faulty_nodes(golden)
    backend = replace(FAULTY_BACKEND, options={"gain_names": list(faulty_names.values())})
    cases = [case for case in generate_cases(golden, TIERS["smoke"]) if case.op]
    failures = {result.op: result.message for result in run_cases(backend, cases) if result.verdict != "pass"}
    named_ops = {
        op
        for op, name in faulty_names.items()
        if failures.get(op, "").startswith(f"{name}: ") and "Likewise" not in failures[op]
    }
    print(f"a gain of {MILD_GAIN} is named, alone, at {len(named_ops)} of {len(faulty_names)} op types")
    for op in (faulty_names.keys() | failures.keys()) - named_ops:
        print(f"  {op}: injected at {faulty_names.get(op)}; reported: {failures.get(op)}")


def main() -> None:
    """Run the selected measurement on each selected model."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="append", choices=MODEL_DOWNLOADERS, help="default: all")
    parser.add_argument("--backend", action="append", help="default: ort-cpu and openvino-cpu")
    parser.add_argument("--word", action="store_true", help="one word, instead of ten sentences")
    parser.add_argument("--faults", action="store_true", help="inject faults, on ort-cpu")
    arguments = parser.parse_args()
    utterances = [published.WORD_PHONEMES] if arguments.word else list(map(convert_to_phonemes, SENTENCES))
    for model_name in arguments.model or MODEL_DOWNLOADERS:
        paths, inputs = zip(*map(MODEL_DOWNLOADERS[model_name], utterances), strict=True)
        with TemporaryDirectory() as directory:
            record_onnx(paths[0], inputs, Path(directory), model_name, has_portable_cases=False)
            golden = open_golden(Path(directory))
            if arguments.faults:
                count_named_faults(golden)
                continue
            for backend_name in arguments.backend or ("ort-cpu", "openvino-cpu"):
                count_false_alarms(golden, backend_name)


if __name__ == "__main__":
    main()
