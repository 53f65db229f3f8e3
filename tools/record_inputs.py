"""Reads the file that `--inputs` names."""

import zlib
from math import prod
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile, is_zipfile

import msgspec
import numpy as np
from numpy.lib import format as npy_format

from ttsconform.fixtures.errors import InputError
from ttsconform.fixtures.models.reference import Utterance

MAX_JSON_BYTES = 2**25
MAX_NPZ_VALUE_COUNT = 2**24  # 11 minutes of audio at 24 kHz
MAX_VALUE_BYTES = 8

_READ_ERRORS = (OSError, ValueError, EOFError, BadZipFile, zlib.error, RecursionError, RuntimeError)

type NamedInputs = dict[str, Any]


def read_input_sets(path: Path) -> list[NamedInputs]:
    """Read an .npz archive, or a .json object or array of objects. Raise InputError for any other file."""
    try:
        content = _read_json(path) if path.suffix.lower() == ".json" else _read_npz(path)
    except (*_READ_ERRORS, msgspec.DecodeError) as error:
        raise InputError(f"cannot read {path} as named inputs, in .json or .npz: {error}") from error
    if content == []:
        raise InputError(f"{path} holds no inputs")
    return content if isinstance(content, list) else [content]


def read_utterance(path: Path) -> Utterance:
    """Read a reference model's `text` ids or `codes`, or both, from a .json or .npz file."""
    input_sets = read_input_sets(path)
    if len(input_sets) > 1:
        raise InputError(f"{path} holds {len(input_sets)} sets of inputs, and a reference model takes one")
    fields = {
        name: value.tolist() if isinstance(value, np.ndarray) else value
        for name, value in input_sets[0].items()
    }
    try:
        utterance = msgspec.convert(fields, Utterance, strict=False)  # engines often store ids as floats
    except msgspec.ValidationError as error:
        raise InputError(
            f"{path} must hold `text`, a list of ids, or `codes`, a list of frames: {error}"
        ) from error
    if not (utterance.text or utterance.codes):
        raise InputError(f"{path} holds neither `text` nor `codes`")
    return utterance


def _read_json(path: Path) -> NamedInputs | list[NamedInputs]:
    with path.open("rb") as file:
        data = file.read(MAX_JSON_BYTES + 1)
    if len(data) > MAX_JSON_BYTES:
        raise ValueError(f"it exceeds the limit of {MAX_JSON_BYTES // 2**20} MiB for JSON")
    content: NamedInputs | list[NamedInputs]
    content = msgspec.json.decode(data.decode("utf-8-sig"), type=dict[str, Any] | list[dict[str, Any]])
    return content


def _read_npz(path: Path) -> NamedInputs:
    with path.open("rb") as file:
        if not is_zipfile(file):
            raise ValueError("it is not an .npz archive, and JSON is read only from a file named .json")
        with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            assert archive.zip
            value_count = sum(_count_values(archive.zip, name) for name in archive.zip.namelist())
            if value_count > MAX_NPZ_VALUE_COUNT:
                raise ValueError(
                    f"it declares {value_count:,} values, and the limit is {MAX_NPZ_VALUE_COUNT:,}"
                )
            return dict(archive)


def _count_values(archive: ZipFile, name: str) -> int:
    """Return the size that an array's header declares, without reading its data."""
    with archive.open(name) as member:
        is_version_1 = npy_format.read_magic(member) == (1, 0)
        read_header = npy_format.read_array_header_1_0 if is_version_1 else npy_format.read_array_header_2_0
        shape, _, dtype = read_header(member)
    if dtype.itemsize > MAX_VALUE_BYTES:
        raise ValueError(f"{name} has the type {dtype}, which is not a real number")
    return prod(max(size, 1) for size in shape)
