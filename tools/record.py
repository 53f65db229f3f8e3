"""`ttsconform record`: records a model's golden, into the cache or a directory."""

import argparse
from pathlib import Path

from ttsconform.fixtures.errors import InputError
from ttsconform.golden.recorder import record_model
from ttsconform.golden.store import Golden, goldens_for, open_golden
from ttsconform.tools.check import ggml_program, onnx_file
from ttsconform.tools.record_export import export_stages
from ttsconform.tools.record_inputs import read_utterance


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's options to `parser`."""
    add = parser.add_argument
    add("--model", action="append", default=[], metavar="NAME", help="default: all of the tier's")
    add("--tier", choices=("standard", "full"), default="standard", help="default: standard")
    add("--checkpoint", metavar="DIR_OR_HUB_NAME", help="trained weights, instead of seeded ones")
    add("--onnx", type=Path, metavar="FILE", help="your own ONNX model, instead of --model")
    add(
        "--inputs",
        type=Path,
        metavar="FILE",
        help=".json or .npz: the ONNX model's inputs, or for --model your own `text` ids and `codes`",
    )
    add("--out", type=Path, metavar="DIR", help="a directory for `--golden` (default: the cache)")
    add("--export", type=Path, metavar="DIR", help="also write the weights and inputs, for your engine")
    onnx_file.add_model_arguments(parser)


def main(arguments: argparse.Namespace) -> int:
    """Record the selected models, and return the exit status."""
    if arguments.program:
        ggml_program.record_into_directory(arguments)
        return 0
    if arguments.onnx:
        onnx_file.record_for_replay(arguments)
        return 0
    if arguments.against or arguments.sample_rate:
        raise InputError("--against and --sample-rate need --onnx")
    bypasses_cache = bool(arguments.out or arguments.checkpoint or arguments.inputs)
    if (bypasses_cache or arguments.export) and len(arguments.model) != 1:
        raise InputError(
            "--out, --checkpoint, --inputs and --export are about one model: name it with --model"
        )
    if bypasses_cache:
        goldens = [_record_into_directory(arguments)]
    else:
        goldens = goldens_for(arguments.tier, arguments.model)
    for golden in goldens:
        print(f"{golden.manifest.model}: {golden.directory}")
        if bypasses_cache:
            print(f"Recorded. Replay it with: ttsconform run --tier standard --golden {golden.directory}")
        if arguments.export:
            export_stages(golden, arguments.export)
            print(f"Its weights, inputs and graphs are in {arguments.export}")
    return 0


def _record_into_directory(arguments: argparse.Namespace) -> Golden:
    (model_name,) = arguments.model
    output_directory = arguments.out or Path(f"{model_name}-golden")
    utterance = read_utterance(arguments.inputs) if arguments.inputs else None
    record_model(model_name, output_directory, arguments.checkpoint, utterance=utterance)
    return open_golden(output_directory)
