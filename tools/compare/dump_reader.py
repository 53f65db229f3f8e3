"""Read the tensors of a dump.

A tensor's name is its file's relative path without the suffix, followed by its key in an archive format.
"""

import csv
import re
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from math import ceil, prod
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

import ml_dtypes
import msgspec
import numpy as np
from safetensors import safe_open

from ttsconform.fixtures.errors import InputError
from ttsconform.fixtures.ops.encoding import Array

MAX_TENSOR_BYTES = 2**31
MAX_RANK = 8
MAX_GGUF_FIELD_COUNT = 200_000
WORD_BYTES = 4  # of an f32 or an i32
HEADERLESS_SUFFIX_PATTERN = re.compile(r"\.(f32|i32)(\.bin)?$", re.IGNORECASE)
RAW_DTYPES = {"f32": "<f4", "i32": "<i4", "float32": "<f4", "int64": "<i8"}

MODEL_HEADER_BYTES = 2**20  # a model's GGUF has its tokenizer's key within these
# CrispASR's .bin files have no header: the type and the shape of each, by a pattern of its stem.
CRISPASR_LAYOUTS = {
    r"generated_codes_s\d\d": ("i32", (-1, 16)),
    r"cp_f\d{3}_step00_embed": ("f32", (2, -1)),
    r"(syn|ref|vd_instruct)_ids|cp_f\d{3}_step\d\d_id": ("i32", (-1,)),
    r"(icl|vd)_\w+|cp_f\d{3}_\w+|talker_prefill_logits|tts_special_emb": ("f32", (-1,)),
}

# The name, the size in bytes and the reader of each tensor in a file.
type TensorReaders = Iterator[tuple[str, int, Callable[[], Array]]]


class DumpedTensor(NamedTuple):
    """A tensor that is read on demand, because a dump may hold far more than is compared."""

    path: Path
    nbytes: int  # approximate, and known without reading it
    read_values: Callable[[], Array]

    def load_values(self) -> Array:
        """Return the values. Raise InputError if they are unreadable, empty or not real numbers."""
        with _convert_read_errors(self.path):
            values = self.read_values()
            if values.dtype.kind not in "fiu" and values.dtype != ml_dtypes.bfloat16:
                raise ValueError(f"it holds {values.dtype} values, and not real numbers")
            if not values.size:
                raise ValueError("it holds an empty tensor")
            return values


def read_dump(dump_path: Path) -> dict[str, DumpedTensor]:
    """Index the tensors in `dump_path` by name. It is a file, or a directory that is searched recursively."""
    if not dump_path.exists():
        raise InputError(f"there is no dump at {dump_path}")
    if dump_path.is_dir():
        root = dump_path
        paths = sorted(dump_path.rglob("*"))
    else:
        root = dump_path.parent
        paths = [dump_path]
    tensors: dict[str, DumpedTensor] = {}
    for path in filter(Path.is_file, paths):
        if any(part.startswith(".") for part in path.relative_to(root).parts):
            continue
        with _convert_read_errors(path):
            for key, nbytes, read_values in _list_file_tensors(path):
                name = "/".join((*path.parent.relative_to(root).parts, key))
                if name in tensors:
                    raise InputError(f"both {tensors[name].path} and {path} hold {name}: remove one")
                tensors[name] = DumpedTensor(path, nbytes, read_values)
    return tensors


@contextmanager
def _convert_read_errors(path: Path) -> Iterator[None]:
    """Convert any exception into an InputError that names `path`."""
    try:
        yield
    except InputError:
        raise
    except (ValueError, OSError) as error:
        raise InputError(f"cannot read {path}: {error}") from error
    except Exception as error:  # each format's library raises its own exception types
        raise InputError(f"cannot read {path}: it is truncated or damaged ({error})") from error


def _list_file_tensors(path: Path) -> TensorReaders:
    """Yield the tensors in `path`; nothing if its suffix is unknown."""
    suffix = path.suffix.lower()
    file_bytes = path.stat().st_size
    archive_listers = {
        ".npz": _list_npz_tensors,
        ".safetensors": _list_safetensors_tensors,
        ".gguf": _list_gguf_tensors,
    }
    if match := HEADERLESS_SUFFIX_PATTERN.search(path.name):
        yield path.name[: match.start()], file_bytes, partial(_read_headerless_file, path, match[1].lower())
    elif suffix == ".bin":
        yield path.stem, file_bytes, partial(_read_bin_file, path)
    elif suffix == ".npy":
        yield path.stem, file_bytes, partial(_read_npy_file, path)
    elif suffix in archive_listers:
        for key, nbytes, read_values in archive_listers[suffix](path):
            yield f"{path.stem}/{key}", nbytes, read_values


def _validate_size(shape: Sequence[int], item_bytes: int, actual_bytes: int) -> None:
    expected_bytes = prod(shape) * item_bytes
    if actual_bytes != expected_bytes:
        defect = "truncated" if actual_bytes < expected_bytes else "too long"
        raise ValueError(
            f"it is {defect}: the shape {list(shape)} takes {expected_bytes:,} bytes, "
            f"and it has {actual_bytes:,}"
        )
    if expected_bytes > MAX_TENSOR_BYTES:
        raise ValueError(f"it is over the limit of {MAX_TENSOR_BYTES // 2**30} GiB for one tensor")


def _read_npy_stream(stream: IO[bytes], size_bytes: int) -> Array:
    npy_format = np.lib.format
    try:
        if npy_format.read_magic(stream) == (1, 0):
            shape, _, dtype = npy_format.read_array_header_1_0(stream)
        else:
            shape, _, dtype = npy_format.read_array_header_2_0(stream)
    except ValueError as error:
        raise ValueError(f"it is truncated, or not an npy file ({error})") from error
    if dtype.hasobject:
        raise ValueError("it holds pickled objects, which are never loaded; save a plain array of numbers")
    _validate_size(shape, dtype.itemsize, actual_bytes=size_bytes - stream.tell())
    stream.seek(0)
    return npy_format.read_array(stream, allow_pickle=False)


def _read_npy_file(path: Path) -> Array:
    with path.open("rb") as stream:
        return _read_npy_stream(stream, path.stat().st_size)


def _list_npz_tensors(path: Path) -> TensorReaders:
    def read_member(member: zipfile.ZipInfo) -> Array:
        with zipfile.ZipFile(path) as archive, archive.open(member) as stream:
            return _read_npy_stream(stream, member.file_size)

    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            yield member.filename.removesuffix(".npy"), member.file_size, partial(read_member, member)


def _list_safetensors_tensors(path: Path) -> TensorReaders:
    def read_tensor(key: str) -> Array:
        with safe_open(path, "numpy") as tensors:
            return np.asarray(tensors.get_tensor(key))

    with safe_open(path, "numpy") as tensors:
        for key in list(tensors.keys()):
            yield key, WORD_BYTES * prod(tensors.get_slice(key).get_shape()), partial(read_tensor, key)


def _list_gguf_tensors(path: Path) -> TensorReaders:
    """Yield the tensors in `path`; nothing if it is a model, which has a tokenizer or weights."""
    with path.open("rb") as stream:
        if b"tokenizer.ggml.tokens" in stream.read(MODEL_HEADER_BYTES):
            return
    import gguf  # slow to import

    class BoundsCheckedReader(gguf.GGUFReader):
        """The library trusts an array's length, and would loop past the end of a damaged file."""

        read_count = 0

        def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Array:
            self.read_count += 1
            if offset + np.dtype(dtype).itemsize * int(count) > len(self.data):
                raise ValueError("it is shorter than its header declares")
            if self.read_count > MAX_GGUF_FIELD_COUNT:
                raise ValueError(f"its header has over {MAX_GGUF_FIELD_COUNT:,} fields")
            values: Array = super()._get(offset, dtype, count, override_order)
            return values

    def read_tensor(tensor: gguf.ReaderTensor) -> Array:
        if tensor.tensor_type == gguf.GGMLQuantizationType.BF16:
            return np.asarray(np.array(tensor.data).view(ml_dtypes.bfloat16))
        if tensor.data.dtype == np.uint8:
            raise ValueError(f"{tensor.name} is quantized ({tensor.tensor_type.name}); dump it as F32")
        return np.array(tensor.data)

    try:
        tensors = BoundsCheckedReader(path).tensors
    except ValueError as error:
        raise ValueError(f"it is truncated, or not a GGUF file ({error})") from error
    if any(tensor.name.endswith(".weight") for tensor in tensors):
        return
    for tensor in tensors:
        yield tensor.name, tensor.n_bytes, partial(read_tensor, tensor)


def _read_raw_values(path: Path, dtype_name: str, shape: Sequence[int], offset_bytes: int = 0) -> Array:
    dtype = np.dtype(RAW_DTYPES[dtype_name])
    _validate_size(shape, dtype.itemsize, actual_bytes=path.stat().st_size - offset_bytes)
    return np.fromfile(path, dtype, offset=offset_bytes).reshape(shape)


def _read_headerless_file(path: Path, dtype_name: str) -> Array:
    """Read a flat tensor, or one whose shape is in the `manifest.tsv` of a qwen3-tts.cpp trace."""
    shape = [ceil(path.stat().st_size / WORD_BYTES)]
    manifest_path = path.with_name("manifest.tsv")
    if manifest_path.is_file():
        with _convert_read_errors(manifest_path):
            lines = manifest_path.read_text("utf-8-sig").splitlines()
            for row in csv.DictReader(lines, delimiter="\t"):
                if row["name"] == path.name:
                    shape = [int(size) for size in row["shape"].split("x")]
    return _read_raw_values(path, dtype_name, shape)


class _OutputMetadata(msgspec.Struct):
    shape: list[int]
    dtype: Literal["float32", "int64"]


class _DumpMetadata(msgspec.Struct):
    outputs: dict[str, _OutputMetadata]


def _read_bin_file(path: Path) -> Array:
    """Read a .bin file as qwen3-tts.cpp's `det_metadata.json` describes it.

    A file that is neither described there nor one of CrispASR's must start with its rank and sizes, as
    qwentts.cpp writes them.
    """
    metadata_path = path.with_name("det_metadata.json")
    if metadata_path.is_file():
        with _convert_read_errors(metadata_path):
            metadata = msgspec.json.decode(metadata_path.read_text("utf-8-sig"), type=_DumpMetadata)
        if output := metadata.outputs.get(path.name):
            return _read_raw_values(path, output.dtype, output.shape)
    for pattern, (dtype_name, shape) in CRISPASR_LAYOUTS.items():
        if re.fullmatch(pattern, path.stem):
            return _read_raw_values(path, dtype_name, [ceil(path.stat().st_size / WORD_BYTES)]).reshape(shape)
    header = np.fromfile(path, "<i4", count=1 + MAX_RANK).tolist()
    rank = header[0] if header else 0
    if not 0 < rank < len(header) or min(header[: 1 + rank]) < 1:
        raise ValueError(
            "it is truncated, or does not start with its rank and sizes as int32; "
            f"if it is bare f32 values, name it {path.stem}.f32"
        )
    return _read_raw_values(path, "f32", header[1 : 1 + rank], offset_bytes=WORD_BYTES * (1 + rank))
