"""The files of a recorded ggml program: its graphs, and the bytes of their leaves."""

import hashlib
import re
from pathlib import Path
from typing import BinaryIO

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from ttsconform.fixtures.errors import InputError
from ttsconform.fixtures.native.ggml.graph import GgmlGraph
from ttsconform.fixtures.native.ggml.tensor import NO_TENSOR, Extent
from ttsconform.fixtures.ops.encoding import Array

GRAPHS_FILE_NAME = "native-graphs.msgpack"
DATA_FILE_NAME = "native-data.bin"
CHUNK_BYTES = 2**16  # a chunk of zeros, as in an unused part of a cache, is not stored
EXTENT_ALIGNMENT = 64
MAX_SOURCE_COUNT = 10
PARAMETER_BYTES = 64


class RecordedGraph(Struct):
    """One call of a node, or one run of a whole graph."""

    stage: str
    name: str
    graph: GgmlGraph
    is_whole: bool = False
    call_count: int = 1  # over the whole run of the program
    cpu_output: tuple[Extent, ...] = ()  # what the CPU backend computed for a node that has no oracle


class DataWriter:
    """Appends tensors' bytes to `file`, each distinct content once."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._offsets_by_digest: dict[bytes, int] = {}

    def append_bytes(self, data: Array) -> tuple[Extent, ...]:
        """Store all of `data`, without a search for the same content."""
        self._file.write(bytes(-self._file.tell() % EXTENT_ALIGNMENT))
        extent = Extent(0, self._file.tell(), len(data))
        self._file.write(data.data)
        return (extent,) if len(data) else ()

    def store_nonzero_chunks(self, data: Array) -> tuple[Extent, ...]:
        """Store each run of nonzero chunks in `data`, unless the file already holds it."""
        is_nonzero = np.maximum.reduceat(data, np.arange(0, len(data), CHUNK_BYTES)) > 0
        boundaries = np.flatnonzero(np.diff(is_nonzero, prepend=False, append=False)) * CHUNK_BYTES
        extents = []
        for start, end in boundaries.reshape(-1, 2).tolist():
            part = data[start:end]
            digest = hashlib.sha256(part.data).digest()
            if digest not in self._offsets_by_digest:
                self._offsets_by_digest[digest] = self.append_bytes(part)[0].file_offset
            extents.append(Extent(start, self._offsets_by_digest[digest], len(part)))
        return tuple(extents)


def write_graphs(directory: Path, recordings: list[RecordedGraph]) -> None:
    """Write the graphs file into `directory`."""
    (directory / GRAPHS_FILE_NAME).write_bytes(msgspec.msgpack.encode(recordings))


def read_graphs(directory: Path) -> list[RecordedGraph]:
    """Return the graphs of the golden in `directory`. Raises InputError if one is malformed."""
    data_path = directory.absolute() / DATA_FILE_NAME
    try:
        content = (directory / GRAPHS_FILE_NAME).read_bytes()
        recordings = msgspec.msgpack.decode(content, type=list[RecordedGraph])
        for recording in recordings:
            _validate_recording(recording, data_path.stat().st_size)
            recording.graph = replace(recording.graph, data_path=str(data_path))
    except (OSError, ValueError, LookupError, msgspec.DecodeError) as error:
        raise InputError(f"the golden {directory} is unusable: {error!r}; record it again") from None
    return recordings


def _validate_recording(recording: RecordedGraph, data_bytes: int) -> None:
    graph = recording.graph
    names = {recording.stage, recording.name, *(tensor.op for tensor in graph.tensors)}
    if not all(re.fullmatch(r"[\w.-]+", name, re.ASCII) for name in names):
        raise ValueError("a name has characters other than letters, digits and ._-")
    if not graph.outputs or not set(graph.outputs) <= set(graph.computing_indices):
        raise ValueError(f"the outputs of {recording.name} are not computing nodes")
    for index, tensor in enumerate(graph.tensors):
        references = (*tensor.sources, tensor.view_source)
        checks = [
            min(*tensor.shape, *tensor.strides, tensor.view_offset) >= 0,
            all(NO_TENSOR <= reference <= index for reference in references),
            tensor.is_computing or index not in references,
            len(tensor.sources) <= MAX_SOURCE_COUNT,
            len(tensor.parameters) == PARAMETER_BYTES or not (tensor.parameters or tensor.is_computing),
            tensor.view_offset + tensor.nbytes <= graph.tensors[graph.get_root(index)].nbytes,
            all(_is_in_bounds(extent, tensor.nbytes, data_bytes) for extent in tensor.extents),
        ]
        if not all(checks) and 0 not in tensor.shape:
            raise ValueError(f"tensor {index} of {recording.name} is out of bounds")
    if not all(_is_in_bounds(each, graph.tensors[-1].nbytes, data_bytes) for each in recording.cpu_output):
        raise ValueError(f"the output of {recording.name} is out of bounds")


def _is_in_bounds(extent: Extent, tensor_bytes: int, data_bytes: int) -> bool:
    is_in_tensor = 0 <= extent.tensor_offset <= tensor_bytes - extent.nbytes
    return extent.nbytes > 0 and is_in_tensor and 0 <= extent.file_offset <= data_bytes - extent.nbytes
