"""Records an ONNX file, for `ttsconform check` and `ttsconform record --onnx`."""

import argparse
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import msgspec

from ttsconform.fixtures.errors import InputError
from ttsconform.golden.foreign.call_collector import sanitize_model_name
from ttsconform.golden.recording.native_manifest import DEFAULT_SAMPLE_RATE
from ttsconform.runners.ort import list_provider_kinds
from ttsconform.runners.registry import list_backends, select_backends
from ttsconform.suites.run_options import RunOptions
from ttsconform.tools.record_inputs import read_input_sets

CHECKED_GOLDENS_DIRECTORY = Path("ttsconform-goldens")  # outside the results, which may be published
MAX_SAMPLE_RATE = 384_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options of this recorder."""
    parser.add_argument("model_file", nargs="?", type=Path, metavar="MODEL.onnx", help="your ONNX model")
    parser.add_argument(
        "--inputs",
        action="append",
        default=[],
        type=Path,
        metavar="FILE",
        help=".json or .npz: the model's inputs by name; repeat it, or write a JSON array, for several",
    )
    add_model_arguments(parser)


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options that `check` and `record --onnx` share."""
    parser.add_argument(
        "--against", type=Path, metavar="OTHER.onnx", help="the original of an f16, int8 or optimized model"
    )
    parser.add_argument(
        "--sample-rate",
        type=int,
        metavar="HZ",
        help=f"of the ONNX model's audio (default: from Piper's MODEL.onnx.json, or {DEFAULT_SAMPLE_RATE})",
    )


def record_golden(arguments: argparse.Namespace, options: RunOptions) -> RunOptions:
    """Record the golden, and return `options` with its directory and the backends that can replay it."""
    known_backends = list_backends(options.ggml_libraries)
    for name in (*options.backend_names, *options.required_names):
        if not any("onnx" in backend.native_formats for backend in select_backends(name, known_backends)):
            raise InputError(f"{name} cannot load an ONNX file: `record --onnx` writes portable cases for it")
    backend_names = options.backend_names or options.required_names or _list_installed_backends()
    directory = CHECKED_GOLDENS_DIRECTORY / sanitize_model_name(arguments.model_file.stem)
    _record_model(arguments.model_file, arguments.inputs, directory, arguments, is_for_check=True)
    return replace(options, golden_directories=(str(directory),), backend_names=backend_names)


def record_for_replay(arguments: argparse.Namespace) -> None:
    """Run `ttsconform record --onnx`."""
    if arguments.model or arguments.checkpoint or arguments.export:
        raise InputError("--onnx is a model of its own: leave out --model, --checkpoint and --export")
    directory = arguments.out or Path(f"{arguments.onnx.stem}-golden")
    input_paths = [arguments.inputs] if arguments.inputs else []
    _record_model(arguments.onnx, input_paths, directory, arguments, is_for_check=False)
    print(f"Recorded. Replay it with: {shlex.join(['ttsconform', 'run', '--golden', str(directory)])}")


def _record_model(
    model_path: Path,
    input_paths: Sequence[Path],
    directory: Path,
    arguments: argparse.Namespace,
    *,
    is_for_check: bool,
) -> None:
    if not input_paths:
        raise InputError("an ONNX model needs --inputs: its inputs by name, as .json or .npz")
    sample_rate = _find_sample_rate(model_path) if arguments.sample_rate is None else arguments.sample_rate
    if not 0 < sample_rate <= MAX_SAMPLE_RATE:
        raise InputError(f"the sample rate must be from 1 to {MAX_SAMPLE_RATE}, not {sample_rate}")
    input_sets = [named_inputs for path in input_paths for named_inputs in read_input_sets(path)]
    if not find_spec("onnx"):
        raise InputError("an ONNX model needs the package onnx: install ttsconform with the extra `ort`")
    from ttsconform.golden.foreign.onnx_model import record_onnx  # imports that optional package

    summary = record_onnx(
        model_path,
        input_sets,
        directory,
        original_path=arguments.against,
        sample_rate=sample_rate,
        has_portable_cases=not is_for_check,
        replaces_other_model=is_for_check or bool(arguments.out),
    )
    print(summary, flush=True)


def _find_sample_rate(model_path: Path) -> int:
    with suppress(OSError, ValueError, LookupError, TypeError, msgspec.DecodeError):
        return int(msgspec.json.decode(Path(f"{model_path}.json").read_bytes())["audio"]["sample_rate"])
    return DEFAULT_SAMPLE_RATE


def _list_installed_backends() -> tuple[str, ...]:
    """Return a backend for each provider of the installed ONNX Runtime, and OpenVINO's CPU."""
    names = [f"ort-{kind}" for kind in list_provider_kinds()] if find_spec("onnxruntime") else []
    if find_spec("openvino"):
        names.append("openvino-cpu")
    if not names:
        raise InputError("no ONNX engine is installed: install ttsconform with the extra `ort` or `openvino`")
    return tuple(names)
