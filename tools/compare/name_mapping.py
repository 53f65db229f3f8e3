"""Map the tensor names of a golden to those of a dump, by a map file or by equal names."""

import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ttsconform.fixtures.errors import InputError
from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.graph import Graph
from ttsconform.suites.results.rules import read_toml

SHIPPED_MAPS = {path.stem: path for path in sorted((Path(__file__).parent / "maps").glob("*.toml"))}
# The shipped maps are for Qwen3-TTS, whose goldens are recognised by these tensors.
SHIPPED_MAP_TENSOR_NAMES = {"talker.prompt", "decoder.audio"}
NUMBER_PLACEHOLDER = "{n}"
_SELECTION_PATTERN = re.compile(r"(?P<name>.+?)(?P<transposed>\.T)?(?:\[(?P<row>-?\d{1,9})\])?", re.DOTALL)


class NameMapping(NamedTuple):
    """The dumped tensor, or the row of it, that corresponds to one tensor of the golden."""

    dump_name: str
    is_transposed: bool = False
    row_index: int | None = None

    def select_values(self, values: Array) -> Array:
        """Apply the transpose and the row index to `values`, ignoring leading batch axes of size 1."""
        if self.is_transposed or self.row_index is not None:
            while values.ndim > 2 and values.shape[0] == 1:
                values = values[0]
        if self.is_transposed:
            values = values.T
        if self.row_index is None:
            return values
        rows = np.atleast_2d(values)
        if not -len(rows) <= self.row_index < len(rows):
            raise InputError(f"the map takes row {self.row_index} of {self.dump_name}, which has {len(rows)}")
        return rows[self.row_index, ...]


@dataclass
class DumpMapping:
    """The name mappings of a whole dump."""

    map_name: str = ""  # a shipped map's name or a map's path; empty if the dump uses the golden's names
    # Both are keyed by stage, then by the golden's tensor name.
    stages: dict[str, dict[str, NameMapping]] = field(default_factory=dict)
    missing_dump_names: dict[str, dict[str, str]] = field(default_factory=dict)

    @property
    def used_dump_names(self) -> set[str]:
        """The names of the dumped tensors that are mapped to a tensor of the golden."""
        return {mapping.dump_name for mappings in self.stages.values() for mapping in mappings.values()}

    def add_mapping(self, stage: str, golden_name: str, mapping: NameMapping) -> None:
        """Map `golden_name` of `stage`. Raise InputError if it already has a different mapping."""
        existing = self.stages.setdefault(stage, {}).setdefault(golden_name, mapping)
        if existing != mapping:
            raise InputError(
                f"it is ambiguous whether {existing.dump_name} or {mapping.dump_name} is the {stage}'s "
                f"{golden_name}: compare one run's directory at a time, or give the whole path in a map"
            )


def get_input_names(graph: Graph) -> set[str]:
    """Return the input names of `graph`, with `codes` for all of `codes.0`, `codes.1` and so on."""
    names = set(graph.inputs)
    if "codes.0" in names:
        names.add("codes")
    return names


def format_suggestion(name: str, known_names: Iterable[str]) -> str:
    """Return a message suffix that suggests the known name closest to `name`, or "" if none is close."""
    matches = get_close_matches(name, list(known_names), n=1)
    return f"; did you mean {matches[0]}?" if matches else ""


def map_dump_names(
    dump_names: Collection[str], graphs: Mapping[str, Graph], map_name: str | None, stages: Collection[str]
) -> DumpMapping:
    """Map the tensors of `stages` to `dump_names`. `graphs` holds the graph of every stage of the golden.

    Without `map_name`, equal names are mapped. If there are none, the shipped map that matches the most
    dumped tensors is used.
    """
    if map_name:
        return _apply_map(dump_names, graphs, map_name, stages)
    identity_mapping = _map_equal_names(dump_names, {stage: graphs[stage] for stage in stages})
    golden_names = {name for graph in graphs.values() for name in graph.specs}
    if identity_mapping.stages or not golden_names.issuperset(SHIPPED_MAP_TENSOR_NAMES):
        return identity_mapping
    shipped_mappings = [_apply_map(dump_names, graphs, name, stages) for name in SHIPPED_MAPS]
    return max([identity_mapping, *shipped_mappings], key=lambda mapping: len(mapping.used_dump_names))


def _map_equal_names(dump_names: Collection[str], graphs: Mapping[str, Graph]) -> DumpMapping:
    dump_mapping = DumpMapping()
    output_names = {stage: {node.output for node in graph.nodes} for stage, graph in graphs.items()}
    for dump_name in dump_names:
        *directories, name = dump_name.split("/")
        stages_in_path = [stage for stage in graphs if stage in directories]
        matching_stages = [stage for stage in stages_in_path or graphs if name in output_names[stage]]
        if len(matching_stages) > 1:
            raise InputError(
                f"{dump_name} is ambiguous: {' and '.join(matching_stages)} both have it. "
                "Give --stage, or put it in a directory named after its stage"
            )
        if matching_stages:
            dump_mapping.add_mapping(matching_stages[0], name, NameMapping(dump_name))
    return dump_mapping


def _apply_map(
    dump_names: Collection[str], graphs: Mapping[str, Graph], map_name: str, stages: Collection[str]
) -> DumpMapping:
    dump_mapping = DumpMapping(map_name)
    for heading, entries in _read_map(map_name).items():
        stage = heading.lower()
        if stage not in graphs:
            raise InputError(
                f"the map {map_name} has [{heading}], and the golden has only {', '.join(graphs)}"
            )
        if stage not in stages:
            continue
        golden_names = {node.output for node in graphs[stage].nodes} | get_input_names(graphs[stage])
        for key, value in entries.items():
            _apply_map_entry(dump_mapping, stage, key, value, golden_names, dump_names)
    return dump_mapping


def _apply_map_entry(
    dump_mapping: DumpMapping,
    stage: str,
    key: str,
    value: str,
    golden_names: Collection[str],
    dump_names: Collection[str],
) -> None:
    """Add the mappings of the map entry `key = value` to `dump_mapping`."""
    map_name = dump_mapping.map_name
    selection = _SELECTION_PATTERN.fullmatch(value)
    if not selection or (NUMBER_PLACEHOLDER in key.lower()) != (NUMBER_PLACEHOLDER in value.lower()):
        raise InputError(
            f"in the map {map_name}, {key} needs a name, with {NUMBER_PLACEHOLDER} on both sides or neither"
        )
    golden_names_by_number = {number: name for name, number in _match_names(key, golden_names).items()}
    if not golden_names_by_number:
        suggestion = format_suggestion(key.replace(NUMBER_PLACEHOLDER, "0"), golden_names)
        raise InputError(
            f"in the map {map_name}, {key} is not a tensor of the {stage} (--list names them){suggestion}"
        )
    numbers_by_dump_name = _match_names(selection["name"], dump_names)
    if golden_names_by_number.keys().isdisjoint(numbers_by_dump_name.values()):
        dump_mapping.missing_dump_names.setdefault(stage, {})[key] = selection["name"]
    row_index = int(selection["row"]) if selection["row"] else None
    for dump_name, number in numbers_by_dump_name.items():
        if number in golden_names_by_number:
            mapping = NameMapping(dump_name, is_transposed=bool(selection["transposed"]), row_index=row_index)
            dump_mapping.add_mapping(stage, golden_names_by_number[number], mapping)


def _match_names(pattern: str, names: Collection[str]) -> dict[str, str]:
    """Return the `names` that match `pattern` in any directory or file, each with its placeholder's number.

    Letter case is ignored only if no name matches with the same case.
    """
    prefix, *suffixes = map(re.escape, re.split(re.escape(NUMBER_PLACEHOLDER), pattern, flags=re.IGNORECASE))
    numbered_suffix = r"0*(?P<n>\d{1,9})" + "0*(?P=n)".join(suffixes) if suffixes else "(?P<n>)"
    expression = f"(?:.*/)?{prefix}{numbered_suffix}"
    for flags in (re.NOFLAG, re.IGNORECASE):
        numbers = {name: match["n"] for name in names if (match := re.fullmatch(expression, name, flags))}
        if numbers:
            return numbers
    return {}


def _read_map(map_name: str) -> dict[str, dict[str, str]]:
    path = SHIPPED_MAPS.get(map_name, Path(map_name))
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a name that is too long)
        raise InputError(f"there is no map at {map_name}; the shipped maps are {', '.join(SHIPPED_MAPS)}")
    tables = read_toml(path)
    for stage, entries in tables.items():
        if not isinstance(entries, dict):
            raise InputError(f"in the map {map_name}, {stage} must be in a stage's table, such as [prefill]")
        for key, value in entries.items():
            if not isinstance(value, str):
                raise InputError(
                    f'in the map {map_name}, write {key} under [{stage}] as "golden.name" = "dump name", '
                    "with both in quotes"
                )
    return tables
