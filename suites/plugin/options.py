"""The command-line options that `pytest -m backend` and `ttsconform run` share."""

import argparse
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ttsconform.suites.plugin.project_table import ProjectTable, find_project_table
from ttsconform.suites.run_options import DEFAULT_OUTPUT_DIRECTORY, DEFAULT_TIMEOUT_SECONDS, RunOptions

type AddOption = Callable[..., object]  # argparse's `add_argument`, or pytest's `addoption`

OPTION_PREFIX = "ttsconform_"  # under pytest, so that no option collides with a project's
FIELDS_BY_DESTINATION = {
    "backend": "backend_names",
    "tier": "tier_name",
    "model": "model_names",
    "golden": "golden_directories",
    "require": "required_names",
    "ggml_lib": "ggml_libraries",
    "expectations": "expectations_path",
    "baseline": "baseline_path",
    "budgets": "budgets_path",
    "no_timing": "skips_timing",
    "require_gpu": "requires_gpu",
    "realtime": "requires_real_time",
    "watchdog": "watchdog_seconds",
    "deadline": "timeout_seconds",
    "out": "output_directory",
}


def parse_seconds(text: str) -> float:
    """Parse a positive, finite number of seconds."""
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number of seconds")
    return float(text)


def add_ggml_option(add: AddOption) -> None:
    """Declare `--ggml-lib`."""
    _add_repeated_option(add, "--ggml-lib", "[LABEL=]DIR", "a ggml build to test")


def add_options(add_option: AddOption, *, flag_prefix: str = "", destination_prefix: str = "") -> None:
    """Declare every option of a run. None has a default here, so that a project's table can supply one."""

    def add(flag: str, **settings: Any) -> None:
        name = flag.removeprefix("--").replace("-", "_")
        add_option(f"--{flag_prefix}{name}".replace("_", "-"), dest=destination_prefix + name, **settings)

    _add_repeated_option(
        add, "--backend", "NAME", "a backend, a family such as cuda, or module:BACKEND (default: all)"
    )
    add(
        "--tier",
        choices=("smoke", "standard", "full"),
        help="how much to run (default: smoke)",
    )
    _add_repeated_option(add, "--model", "NAME", "a model (default: all of the tier's)")
    _add_repeated_option(
        add, "--golden", "DIR", "a directory from `ttsconform record`, in place of the tier's models"
    )
    _add_repeated_option(add, "--require", "NAME", "a backend or family that must run, and skip no case")
    add("--require-gpu", action="store_true", help="a GPU backend on a software device turns the run red")
    add_ggml_option(add)
    add("--expectations", type=Path, metavar="FILE", help="known failures, which do not turn the run red")
    add("--baseline", type=Path, metavar="FILE", help="earlier results; a regression turns the run red")
    add("--budgets", type=Path, metavar="FILE", help="your own ceilings, in milliseconds")
    add("--no-timing", action="store_true", help="check values, crashes and hangs, but not speed")
    add("--realtime", action="store_true", help="a model that is slower than speech turns the run red")
    add(
        "--watchdog",
        type=parse_seconds,
        metavar="SECONDS",
        help="the longest safe submission (default: 2 on a GPU, none on a CPU)",
    )
    add(
        "--deadline",
        type=parse_seconds,
        metavar="SECONDS",
        help=f"the timeout after which a small op counts as hung (default: {DEFAULT_TIMEOUT_SECONDS:g})",
    )
    add(
        "--out",
        type=Path,
        metavar="DIR",
        help=f"where results and the dashboard go (default: {DEFAULT_OUTPUT_DIRECTORY})",
    )


def read_options(namespace: argparse.Namespace) -> RunOptions:
    """Convert a command's parsed arguments, with defaults from the table of the current project."""
    return merge_options(vars(namespace), find_project_table(Path.cwd()))


def merge_options(arguments: Mapping[str, Any], table: ProjectTable | None) -> RunOptions:
    """Take each option from `arguments`, else from `table`. One that `arguments` lacks keeps its default."""
    table_values = _read_table_values(table) if table else {}
    fields: dict[str, Any] = {"project_directory": table.path.parent} if table else {}
    for destination, field_name in FIELDS_BY_DESTINATION.items():
        if destination in arguments and (value := arguments[destination] or table_values.get(destination)):
            fields[field_name] = tuple(value) if isinstance(value, list) else value
    return RunOptions(**fields)


def _read_table_values(table: ProjectTable) -> dict[str, Any]:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    add_options(parser.add_argument)
    values = vars(table.parse_values(parser))
    directory = table.path.parent
    values["out"] = values["out"] or DEFAULT_OUTPUT_DIRECTORY
    for destination in ("expectations", "baseline", "budgets", "out"):
        if values[destination]:
            values[destination] = directory / values[destination].expanduser()
    values["golden"] = [str(directory / Path(path).expanduser()) for path in values["golden"]]
    values["ggml_lib"] = [
        f"{label}{separator}{directory / Path(path).expanduser()}"
        for label, separator, path in (library.rpartition("=") for library in values["ggml_lib"])
    ]
    return values


def format_options(options: RunOptions) -> list[str]:
    """Return the pytest arguments that select `options`."""
    argv = []
    for destination, field_name in FIELDS_BY_DESTINATION.items():
        flag = f"--{OPTION_PREFIX}{destination}".replace("_", "-")
        value = getattr(options, field_name)
        if value is True:
            argv.append(flag)
        elif isinstance(value, tuple):
            argv += [f"{flag}={item}" for item in value]
        elif value:
            argv.append(f"{flag}={value}")
    return argv


def _add_repeated_option(add: AddOption, flag: str, metavar: str, description: str) -> None:
    add(flag, action="append", default=[], metavar=metavar, help=f"{description}; repeats")
