"""The options of `ttsconform compare`."""

import argparse
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from ttsconform.fixtures.errors import InputError
from ttsconform.fixtures.ops.graph import WeightType
from ttsconform.tools.compare.name_mapping import SHIPPED_MAPS
from ttsconform.tools.compare.precision import PRECISION_NAMES, DeclaredPrecision

DUMP_OPTIONS = ("golden", "map", "precision", "weights", "prefill", "given", "list")


@dataclass(frozen=True, kw_only=True)
class CompareOptions:
    """Which dump or program is compared with which reference, and how."""

    dump_path: Path | None
    golden_directory: Path | None
    model_name: str | None  # used if there is no golden_directory
    map_name: str | None
    stage_names: tuple[str, ...]  # empty for all stages
    precision: DeclaredPrecision
    prefill_mode: str | None  # None accepts either mode
    given_names: tuple[str, ...]  # intermediate tensors that are taken from the dump as inputs
    checkpoint: str | None  # for a program; None for the seeded weights
    top_k: int | None  # for a program; None for the model's own
    backend_name: str | None
    output_directory: Path


def add_compare_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that select the dump, the golden and the comparison to `parser`."""
    parser.add_argument(
        "dump", nargs="?", type=Path, metavar="DUMP", help="the directory or file that the engine wrote"
    )
    golden_group = parser.add_mutually_exclusive_group()
    golden_group.add_argument("--golden", type=Path, metavar="DIR", help="a golden from `ttsconform record`")
    golden_group.add_argument(
        "--model",
        metavar="NAME",
        help="a model's golden, as in the standard tier; for a program, it is detected",
    )
    parser.add_argument(
        "--checkpoint",
        metavar="DIR_OR_HUB_NAME",
        help="for a program: the weights that it was converted from (default: those of `record --export`)",
    )
    parser.add_argument(
        "--top-k",
        type=int,
        metavar="K",
        help="for a program: the worst rank of a sampled code; 1 if greedy (default: 50)",
    )
    parser.add_argument(
        "--map",
        metavar="FILE_OR_NAME",
        help=f"maps the golden's tensor names to the dump's; shipped: {', '.join(SHIPPED_MAPS)}",
    )
    parser.add_argument(
        "--stage", action="append", default=[], metavar="NAME", help="only this stage; repeats"
    )
    parser.add_argument("--precision", choices=PRECISION_NAMES, help="the engine's arithmetic (default: f32)")
    parser.add_argument("--weights", choices=get_args(WeightType), help="its weights' type (default: f32)")
    parser.add_argument(
        "--prefill", choices=("streaming", "non-streaming"), help="the expected mode (default: either)"
    )
    parser.add_argument(
        "--given",
        action="append",
        default=[],
        metavar="TENSOR",
        help="take a tensor, such as talker.prompt, from the dump as an unchecked input; repeats",
    )


def read_compare_options(arguments: argparse.Namespace) -> CompareOptions:
    """Convert the parsed command line to CompareOptions."""
    _validate_arguments(arguments)
    return CompareOptions(
        dump_path=arguments.dump,
        golden_directory=arguments.golden,
        model_name=arguments.model,
        map_name=arguments.map,
        stage_names=tuple(arguments.stage),
        precision=DeclaredPrecision(arguments.precision or "f32", arguments.weights or "f32"),
        prefill_mode=arguments.prefill,
        given_names=tuple(arguments.given),
        checkpoint=arguments.checkpoint,
        top_k=arguments.top_k,
        backend_name=arguments.name,
        output_directory=arguments.out,
    )


def _validate_arguments(arguments: argparse.Namespace) -> None:
    if not arguments.program:
        if not arguments.golden and not arguments.model:
            raise InputError("a dump needs --golden or --model; to trace an engine, give `-- COMMAND`")
        if arguments.checkpoint or arguments.top_k is not None:
            raise InputError("--checkpoint and --top-k apply to `compare -- COMMAND`, not to a dump")
        return
    if arguments.dump:
        raise InputError("give either DUMP or `-- COMMAND`, not both")
    if dump_options := [name for name in DUMP_OPTIONS if getattr(arguments, name)]:
        raise InputError(f"--{dump_options[0]} applies to a dump, not to `compare -- COMMAND`")
    if arguments.top_k is not None and arguments.top_k < 1:
        raise InputError(f"--top-k must be at least 1, got {arguments.top_k}")
