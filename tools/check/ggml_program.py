"""Records a ggml program, for `ttsconform check` and `ttsconform record`."""

import argparse
import shlex
from dataclasses import replace
from pathlib import Path

from ttsconform.fixtures.errors import InputError
from ttsconform.golden.foreign.ggml.recorder import get_model_name, record_program
from ttsconform.suites.run_options import RunOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options of this recorder."""
    parser.epilog = "With `-- COMMAND...`, --ggml-lib defaults to the ggml build that the program loads."


def record_golden(arguments: argparse.Namespace, options: RunOptions) -> RunOptions:
    """Record the golden, and return `options` with its directory and the ggml build to replay it on."""
    golden_directory = _get_default_directory(arguments.program)
    summary = record_program(arguments.program, golden_directory)
    print(summary.description, flush=True)
    if not (options.ggml_libraries or summary.library_directory):
        raise InputError(
            "the program links ggml statically. Build that ggml with -DBUILD_SHARED_LIBS=ON, then: "
            + _format_replay_command(golden_directory, "")
        )
    libraries = options.ggml_libraries or (summary.library_directory,)
    return replace(options, golden_directories=(str(golden_directory),), ggml_libraries=libraries)


def record_into_directory(arguments: argparse.Namespace) -> None:
    """Run `ttsconform record -- COMMAND`."""
    if arguments.model or arguments.checkpoint or arguments.onnx or arguments.inputs or arguments.export:
        raise InputError("with a program after `--`, the only option is --out")
    golden_directory = arguments.out or _get_default_directory(arguments.program)
    summary = record_program(arguments.program, golden_directory)
    print(summary.description)
    print(f"Replay it with: {_format_replay_command(golden_directory, summary.library_directory)}")


def _get_default_directory(argv: list[str]) -> Path:
    return Path(f"{get_model_name(argv)}-golden")  # outside the results, which get published


def _format_replay_command(golden_directory: Path, library_directory: str) -> str:
    library = library_directory or "BUILD_DIRECTORY"
    return shlex.join(["ttsconform", "run", "--golden", str(golden_directory), "--ggml-lib", library])
