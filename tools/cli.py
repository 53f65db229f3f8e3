"""The `ttsconform` command. Each subcommand is a module, imported only when it is chosen."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from io import TextIOWrapper
from typing import cast

from ttsconform.fixtures.errors import InputError

BAD_INPUT_STATUS = 2
ABORT_BISECT_STATUS = 128
INTERRUPTED_STATUS = 130
BROKEN_PIPE_STATUS = 141
# The module and the description of each subcommand.
COMMANDS = {
    "backends": ("backends", "list the backends that were found, and how to get the rest"),
    "run": ("run", "run the suite, and write the results and the dashboard"),
    "check": ("check.command", "record your own ONNX model or ggml program, and run the suite on it"),
    "record": (
        "record",
        "record a golden: of one of our models, your ONNX model or your ggml program",
    ),
    "report": ("report.command", "merge results into one dashboard"),
    "compare": ("compare.command", "check the tensors that your engine dumped against a golden"),
    "check-server": ("server.command", "test an OpenAI-compatible speech endpoint"),
    "repro": ("repro.command", "shrink a failure, and write a script that shows it"),
    "bisect": ("bisect", "find the switch or the commit behind a failure"),
    "scorecard": ("scorecard.command", "inject faults, and count what the suite and its peers catch"),
    "expect": ("expect", "write or update an expectations file from a run"),
}
PROGRAM_COMMANDS = (["check"], ["record"], ["compare"])  # these take the user's program after `--`


def _configure_encodings() -> None:
    """Use UTF-8 for file names, here and in the workers, and never fail to print a character."""
    if sys.getfilesystemencoding() != "utf-8" and not sys.flags.utf8_mode:
        os.execve(
            sys.executable, [sys.executable, "-Xutf8", *sys.orig_argv[1:]], os.environ | {"PYTHONUTF8": "1"}
        )
    cast(TextIOWrapper, sys.stdout).reconfigure(errors="backslashreplace")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the subcommand that `argv` names (default: the process's arguments); return the exit status."""
    if argv is None:
        _configure_encodings()
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="ttsconform",
        description="Does this backend run a TTS model correctly, fast enough and without hanging?",
        epilog="Exit status: 0 green, 1 red, 2 bad usage or input.",
    )
    if argv[:1] == ["--version"]:
        from importlib.metadata import version  # slower to import than `--help` is to run

        print(f"ttsconform {version('ttsconform')}")
        return 0
    parser.add_argument("--version", action="store_true", help="print the version, and exit")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, (module_name, description) in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=description, description=description, allow_abbrev=False)
        if argv[:1] == [name]:
            module = import_module(f"ttsconform.tools.{module_name}")
            module.add_arguments(subparser)
    program: list[str] = []
    if argv[:1] in PROGRAM_COMMANDS and "--" in argv:
        program = argv[argv.index("--") + 1 :]
        argv = argv[: argv.index("--")]
    try:
        arguments = parser.parse_args(argv)
    except SystemExit as parser_exit:
        # `git bisect run` reads status 2 as a bad commit, so a usage error must abort it instead.
        is_git_bisect = argv[:1] == ["bisect"] and "--git" in argv
        if parser_exit.code and is_git_bisect:
            return ABORT_BISECT_STATUS
        return int(parser_exit.code or 0)
    arguments.argv = argv[1:]
    arguments.program = program
    try:
        return int(module.main(arguments))
    except InputError as error:
        print(f"ttsconform: {error}", file=sys.stderr)
        return BAD_INPUT_STATUS
    except KeyboardInterrupt:
        return INTERRUPTED_STATUS
    except BrokenPipeError:  # as in `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return BROKEN_PIPE_STATUS
