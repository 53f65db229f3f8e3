"""Writes a golden through a staging directory, so that a failed recording leaves the destination intact."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

from safetensors import SafetensorError

from ttsconform.fixtures.errors import InputError
from ttsconform.golden.files import MANIFEST_FILE_NAME, is_manifest, list_data_files

PARTIAL_MARKER = ".partial-"  # in the name of a directory that is being written or removed


class WriteError(InputError):
    """The file system rejected a write of the golden."""


@contextmanager
def create_staging_directory(output_directory: Path) -> Iterator[Path]:
    """Yield an empty directory, whose content replaces that of `output_directory` if the block succeeds."""
    staging_name = f"{PARTIAL_MARKER}{uuid4().hex[:8]}"
    # An existing directory is kept: it may be a mount point, or the user's working directory.
    output_exists = os.path.lexists(output_directory)
    if output_exists:
        staging_directory = output_directory / staging_name
    else:
        staging_directory = Path(f"{output_directory}{staging_name}")
    try:
        old_paths = _list_replaceable_paths(output_directory) if output_exists else []
        staging_directory.mkdir(parents=True)
        yield staging_directory
        if output_exists:
            _replace_content(output_directory, old_paths, staging_directory)
        else:
            staging_directory.rename(output_directory)
    except (OSError, SafetensorError) as error:
        raise WriteError(f"cannot write the golden {output_directory}: {error}") from error
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def _list_replaceable_paths(directory: Path) -> list[Path]:
    """Return the content of `directory`, which may be only a golden and abandoned staging directories."""
    if directory.is_dir():
        paths = list(directory.glob(f"{PARTIAL_MARKER}*"))
        manifest_path = directory / MANIFEST_FILE_NAME
        if manifest_path.is_file() and is_manifest(manifest_path):
            paths += [manifest_path, *list_data_files(directory)]
        if set(paths) == set(directory.iterdir()):
            return paths
    raise InputError(f"{directory} exists and is not just a golden; choose a new or empty directory")


def _replace_content(output_directory: Path, old_paths: list[Path], staging_directory: Path) -> None:
    # The manifest moves first, so that an interrupted replacement is recognized as a damaged golden.
    manifest_path = output_directory / MANIFEST_FILE_NAME
    (staging_directory / MANIFEST_FILE_NAME).replace(manifest_path)
    for path in set(old_paths) - {manifest_path}:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
    for path in list_data_files(staging_directory):
        path.rename(output_directory / path.name)
