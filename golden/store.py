"""Opens goldens, and finds the goldens of a tier. Imports no engine and no recorder."""

import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from safetensors import SafetensorError

from ttsconform.fixtures.errors import InputError
from ttsconform.fixtures.models.registry import MODELS, TIERS, find_model
from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.sources import Stored
from ttsconform.golden.cache import ensure_cached_golden
from ttsconform.golden.files import (
    NATIVE_FILE_PATTERN,
    TensorEntry,
    compute_sha256,
    index_tensor_file,
    read_manifest,
)
from ttsconform.golden.format import Manifest
from ttsconform.golden.validation import validate_manifest

SMOKE_DIRECTORY = Path(__file__).parent / "smoke"

_HASH_THREAD_COUNT = 4


@dataclass(frozen=True, eq=False)
class Golden:
    """A validated golden: its manifest, and access to its tensors by key."""

    directory: Path
    manifest: Manifest = field(repr=False)
    _entries: Mapping[str, TensorEntry] = field(repr=False)

    def get_source(self, key: str) -> Stored:
        """Return the location of an input, a weight or a reference output, for a worker to map."""
        entry = self._entries[key]
        if entry.dtype == "f64":
            raise ValueError(f"{key} is float64, which only `tensor` reads")
        return entry.source

    def tensor(self, key: str) -> Array:
        """Return a tensor as a read-only view of its file."""
        return self._entries[key].map_array()


def open_golden(directory: Path) -> Golden:
    """Validate and open the golden in `directory`. Raise InputError if it is missing or invalid."""
    return _load_golden(directory, remedy="record it again, into a new directory", check_every_length=True)


def goldens_for(tier: str, models: Sequence[str]) -> list[Golden]:
    """Return the goldens of `models`, or of all of the tier's models if `models` is empty.

    A golden that is neither committed nor cached is recorded first.
    """
    if tier not in TIERS:
        raise InputError(f"unknown tier {tier!r}; the tiers are {', '.join(TIERS)}")
    for model_name in models:
        find_model(model_name)  # reject an unknown name before any recording starts
    model_names = list(dict.fromkeys(models)) or _list_tier_models(tier)
    return [_load_model_golden(model_name, tier) for model_name in model_names]


def _list_tier_models(tier: str) -> list[str]:
    if tier == "smoke":
        return [name for name, entry in MODELS.items() if entry.smoke_content]
    return [name for name, entry in MODELS.items() if tier in entry.tiers]


def _load_model_golden(model_name: str, tier: str) -> Golden:
    """Open the committed golden if it has all that `tier` needs, and otherwise the cached one."""
    smoke_content = MODELS[model_name].smoke_content
    if smoke_content == "recordings" or (smoke_content and tier == "smoke"):
        directory = SMOKE_DIRECTORY / model_name
        remedy = "install ttsconform again"
    else:
        directory = ensure_cached_golden(model_name)
        remedy = "delete that directory, and the next run records it again"
    # The recorder has already validated these goldens at every length.
    return _load_golden(directory, remedy=remedy, check_every_length=False)


def _load_golden(directory: Path, *, remedy: str, check_every_length: bool) -> Golden:
    if not directory.is_dir():
        raise InputError(f"there is no golden at {directory}: it is not a directory")
    try:
        manifest = read_manifest(directory)
        entries = _index_tensor_files(directory.resolve(), manifest.files)
        validate_manifest(manifest, entries, check_every_length=check_every_length)
    except (ValueError, OSError, SafetensorError) as error:
        # The message may quote the golden, whose control characters must not reach a terminal.
        cause = "".join(character if character.isprintable() else "?" for character in str(error))
        raise InputError(f"the golden {directory} is unusable: {cause}; {remedy}") from error
    return Golden(directory, manifest, entries)


def _index_tensor_files(directory: Path, expected_hashes: Mapping[str, str]) -> dict[str, TensorEntry]:
    """Verify each file's location and hash, and return the tensors of all files by key."""
    for name in expected_hashes:
        path = directory / name
        if (
            not re.fullmatch(r"[\w.-]+\.safetensors|native-[\w.-]+", name)
            or path.resolve().parent != directory
        ):
            raise ValueError(f"{name!r} is not a safetensors or native file inside its directory")
        if not path.is_file():
            raise ValueError(f"{name} is missing")
    paths = [directory / name for name in expected_hashes]
    # Headers first: they give each file's size, so a padded one is refused before it is hashed.
    indices = {path: _read_index(path) for path in paths if not path.match(NATIVE_FILE_PATTERN)}
    with ThreadPoolExecutor(_HASH_THREAD_COUNT) as pool:
        actual_hashes = list(pool.map(compute_sha256, paths))
    entries: dict[str, TensorEntry] = {}
    for path, actual_hash in zip(paths, actual_hashes, strict=True):
        if actual_hash != expected_hashes[path.name]:
            raise ValueError(f"{path.name} is damaged: it does not match its hash")
        file_entries = indices.get(path, {})  # the reader of a native format validates its files
        if duplicate_keys := file_entries.keys() & entries.keys():
            raise ValueError(f"two files hold {min(duplicate_keys)!r}")
        entries |= file_entries
    return entries


def _read_index(path: Path) -> dict[str, TensorEntry]:
    try:
        return index_tensor_file(path)
    except SafetensorError as error:
        raise ValueError(f"{path.name} is damaged: {error}") from error
