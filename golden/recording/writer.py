"""Writes a golden's tensor files and manifest."""

import hashlib
from collections.abc import Hashable
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.sources import Stored
from ttsconform.golden.files import (
    TENSOR_FILE_PATTERN,
    TensorEntry,
    compute_sha256,
    index_tensor_file,
    write_manifest,
)
from ttsconform.golden.format import Manifest
from ttsconform.golden.validation import validate_manifest

# Saving copies all of a file's tensors, so this threshold bounds the recorder's memory.
FLUSH_THRESHOLD_BYTES = 256 * 2**20


class GoldenWriter:
    """Writes each distinct tensor once, into numbered files in `directory`, and then the manifest."""

    def __init__(self, directory: Path) -> None:
        self.file_hashes: dict[str, str] = {}  # the SHA-256 of each file written so far, by file name
        self._directory = directory
        self._keys_by_identity: dict[Hashable, str] = {}
        self._pending_tensors: dict[str, Array] = {}
        self._entries: dict[str, TensorEntry] = {}

    def add_weight(self, name: str, values: Array) -> str:
        """Store a weight and return its key, which is `name`: in one model, a name implies the values."""
        return self._add_unique_tensor(identity=name, key=name, values=values)

    def add_tensor(self, key: str, values: Array) -> str:
        """Store a tensor and return its key: `key`, or the key of an equal tensor that was added earlier."""
        values = np.ascontiguousarray(values)
        identity = (values.dtype, values.shape, hashlib.sha256(values.data).digest())
        return self._add_unique_tensor(identity=identity, key=key, values=values)

    def get_source(self, key: str) -> Stored:
        """Return a tensor's location on disk, and flush first if the tensor is pending."""
        if key in self._pending_tensors:
            self.flush()
        return self._entries[key].source

    def flush(self) -> None:
        """Write the pending tensors, if any, into the next numbered file."""
        if not self._pending_tensors:
            return
        path = self._directory / TENSOR_FILE_PATTERN.replace("*", f"{len(self.file_hashes):03}")
        save_file(self._pending_tensors, path)
        path.chmod(self._directory.stat().st_mode & 0o666)  # safetensors creates the file with mode 0600
        self.file_hashes[path.name] = compute_sha256(path)
        self._entries |= index_tensor_file(path)
        self._pending_tensors = {}

    def save_manifest(self, manifest: Manifest) -> None:
        """Validate `manifest` against the flushed tensors and write it. Raise ValueError if it is invalid."""
        validate_manifest(manifest, self._entries)
        write_manifest(self._directory, manifest)

    def _add_unique_tensor(self, identity: Hashable, key: str, values: Array) -> str:
        if identity not in self._keys_by_identity:
            self._keys_by_identity[identity] = key
            self._pending_tensors[key] = values
            if sum(tensor.nbytes for tensor in self._pending_tensors.values()) >= FLUSH_THRESHOLD_BYTES:
                self.flush()
        return self._keys_by_identity[identity]
