"""The files of a golden: `golden.json`, which holds its own checksum, and the safetensors files it lists."""

import hashlib
import re
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace
from safetensors import safe_open

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.schemas import Shape
from ttsconform.fixtures.ops.sources import Stored
from ttsconform.golden.format import FORMAT_VERSION, NATIVE_FORMAT_VERSION, Manifest

MANIFEST_FILE_NAME = "golden.json"
TENSOR_FILE_PATTERN = "tensors-*.safetensors"
NATIVE_FILE_PATTERN = "native-*"
MAX_MANIFEST_BYTES = 64 * 2**20

_NUMPY_DTYPES = {"F32": np.float32, "I32": np.int32, "F64": np.float64}
_HEADER_LENGTH_BYTES = 8  # a safetensors file starts with the length of its header


class TensorEntry(NamedTuple):
    """The location, type and shape of one tensor in a safetensors file."""

    source: Stored
    dtype: str  # "f32", "i32" or "f64"
    shape: Shape

    def map_array(self) -> Array:
        """Return the tensor as a read-only memory map."""
        dtype = _NUMPY_DTYPES[self.dtype.upper()]
        array = np.memmap(self.source.path, dtype, mode="r", offset=self.source.offset, shape=self.shape)
        return np.asarray(array)


class _VersionHeader(msgspec.Struct):
    format: int


def compute_sha256(path: Path) -> str:
    """Return the hexadecimal SHA-256 of a file."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_manifest(directory: Path, manifest: Manifest) -> None:
    """Write `manifest` to `golden.json` in `directory`, with a new checksum."""
    checksum = hashlib.sha256(msgspec.json.encode(replace(manifest, checksum=""))).hexdigest()
    (directory / MANIFEST_FILE_NAME).write_bytes(msgspec.json.encode(replace(manifest, checksum=checksum)))


def list_data_files(directory: Path) -> list[Path]:
    """Return the files in `directory` that are named like a golden's data files."""
    return [*directory.glob(TENSOR_FILE_PATTERN), *directory.glob(NATIVE_FILE_PATTERN)]


def is_manifest(path: Path) -> bool:
    """Return whether the file starts like a manifest of any format version, even a damaged one."""
    with path.open("rb") as file:
        return bool(re.match(rb'\{"format":\d+,"model":', file.read(32)))


def read_manifest(directory: Path) -> Manifest:
    """Read `golden.json` in `directory`. Raise ValueError if it is missing, damaged or of another format."""
    path = directory / MANIFEST_FILE_NAME
    if not path.is_file():
        raise ValueError(f"it has no {MANIFEST_FILE_NAME}")
    if path.resolve().parent != directory.resolve():
        raise ValueError(f"{MANIFEST_FILE_NAME} is a link to a file outside its directory")
    if path.stat().st_size > MAX_MANIFEST_BYTES:
        raise ValueError(f"{MANIFEST_FILE_NAME} is over the limit of {MAX_MANIFEST_BYTES // 2**20} MiB")
    content = path.read_bytes()
    try:
        version = msgspec.json.decode(content, type=_VersionHeader).format
        if version not in (FORMAT_VERSION, NATIVE_FORMAT_VERSION):
            raise ValueError(
                f"it has format {version}, and this ttsconform reads up to {NATIVE_FORMAT_VERSION}"
            )
        manifest = msgspec.json.decode(content, type=Manifest)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ValueError(f"{MANIFEST_FILE_NAME} is damaged: {error}") from error
    content_without_checksum = content.replace(manifest.checksum.encode(), b"", 1)
    if hashlib.sha256(content_without_checksum).hexdigest() != manifest.checksum:
        raise ValueError(f"{MANIFEST_FILE_NAME} is damaged: it does not match its checksum")
    return manifest


def index_tensor_file(path: Path) -> dict[str, TensorEntry]:
    """Return each tensor's location by key, so that a worker can map it without the safetensors library."""
    with safe_open(path, "numpy"), path.open("rb") as file:  # safe_open validates the header
        header_bytes = int.from_bytes(file.read(_HEADER_LENGTH_BYTES), "little")
        header = msgspec.json.decode(file.read(header_bytes))
    header.pop("__metadata__", None)
    if unsupported_dtypes := {tensor["dtype"] for tensor in header.values()} - set(_NUMPY_DTYPES):
        raise ValueError(f"{path.name} holds tensors of type {min(unsupported_dtypes)}")
    data_offset = _HEADER_LENGTH_BYTES + header_bytes
    return {
        key: TensorEntry(
            source=Stored(str(path), data_offset + tensor["data_offsets"][0]),
            dtype=tensor["dtype"].lower(),
            shape=tuple(tensor["shape"]),
        )
        for key, tensor in header.items()
    }
