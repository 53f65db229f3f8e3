"""`ttsconform check`: selects the recorder for an ONNX file or a ggml program."""

import argparse
from dataclasses import replace

from ttsconform.fixtures.errors import InputError
from ttsconform.suites.plugin.options import read_options
from ttsconform.tools import run
from ttsconform.tools.check import ggml_program, onnx_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options of a run, and those of each recorder."""
    parser.usage = "%(prog)s MODEL.onnx --inputs FILE [options]\n       %(prog)s [options] -- COMMAND..."
    onnx_file.add_arguments(parser)
    ggml_program.add_arguments(parser)
    run.add_arguments(parser)


def main(arguments: argparse.Namespace) -> int:
    """Record the model or the program, then run its cases."""
    if bool(arguments.model_file) == bool(arguments.program):
        raise InputError("name either an ONNX file, or your program after `--`")
    options = read_options(arguments)
    options = replace(options, model_names=(), golden_directories=())  # a project's table may name some
    if arguments.model or arguments.golden:
        raise InputError("check tests your own model: leave out --model and --golden")
    recorder = ggml_program if arguments.program else onnx_file
    return run.run_session(recorder.record_golden(arguments, options), arguments)
