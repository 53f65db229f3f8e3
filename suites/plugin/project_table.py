"""Reads the `[tool.ttsconform]` table, with which a project opts in and sets its default options."""

import argparse
import tomllib
from pathlib import Path
from typing import Any, NamedTuple

from ttsconform.fixtures.errors import InputError

PROJECT_FILE_NAME = "pyproject.toml"
TABLE_NAME = "[tool.ttsconform]"


class ProjectTable(NamedTuple):
    """The table's keys and values, and the file that holds it."""

    path: Path
    values: dict[str, Any]

    def parse_values(self, parser: argparse.ArgumentParser) -> argparse.Namespace:
        """Convert the values with `parser`, which has an option for each valid key."""
        argv = []
        for key, value in self.values.items():
            flag = f"--{key.replace('_', '-')}"
            items = value if isinstance(value, list) else [value]
            argv += [flag if item is True else f"{flag}={item}" for item in items if item is not False]
        try:
            namespace, unknown_argv = parser.parse_known_args(argv)
        except argparse.ArgumentError as error:
            raise InputError(f"{TABLE_NAME} in {self.path}: {error}") from None
        if unknown_argv:
            key = unknown_argv[0].removeprefix("--").partition("=")[0]
            raise InputError(f"{TABLE_NAME} in {self.path} has the key {key!r}, which is no option of `run`")
        return namespace


def find_project_table(directory: Path) -> ProjectTable | None:
    """Return the table of the nearest `pyproject.toml` in or above `directory`, if it has one."""
    paths = (parent / PROJECT_FILE_NAME for parent in (directory, *directory.parents))
    path = next((path for path in paths if path.is_file()), None)
    if path is None:
        return None
    try:
        content = path.read_bytes()
        if b"ttsconform" not in content:  # another project's errors are not ours to report
            return None
        values = tomllib.loads(content.decode("utf-8-sig")).get("tool", {}).get("ttsconform")
    except (OSError, ValueError, AttributeError) as error:
        raise InputError(f"cannot read {path}: {error}") from None
    if values is not None and not isinstance(values, dict):
        raise InputError(f"{TABLE_NAME} in {path} must be a table")
    return None if values is None else ProjectTable(path, values)
