"""The cache of goldens that are recorded on first use."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

from ttsconform.fixtures.errors import InputError
from ttsconform.fixtures.models.registry import require_packages
from ttsconform.golden.fingerprint import compute_fingerprint

# The recorder exits with this status after it writes an InputError's message to stdout.
INPUT_ERROR_EXIT_STATUS = 2

_RECORDER_MODULE = "ttsconform.golden.recorder"
_SIGKILL_EXIT_STATUS = -9


def get_cache_root() -> Path:
    """Return the directory that holds the cached goldens, each in `MODEL/FINGERPRINT/`."""
    root = os.environ.get("TTSCONFORM_CACHE") or user_cache_path("ttsconform", appauthor=False)
    return Path(root).expanduser().absolute() / "goldens"


def ensure_cached_golden(model_name: str) -> Path:
    """Return the directory of a model's cached golden, and record the golden first if it is missing."""
    directory = get_cache_root() / model_name / compute_fingerprint(model_name)
    if not os.path.isdir(directory):  # noqa: PTH112 (Path.is_dir raises if the cache is unreadable)
        require_packages(model_name)
        _run_recorder(model_name, directory)
    with suppress(OSError):  # a populated cache may be read-only
        os.utime(directory)  # eviction reads the modification time as the time of last use
    return directory


def _run_recorder(model_name: str, directory: Path) -> None:
    """Record in a child process, because torch may load a driver and does not release its memory."""
    command = [sys.executable, "-P", "-m", _RECORDER_MODULE, model_name, str(directory), str(os.getpid())]
    child = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, check=False)
    if child.returncode == 0:
        return
    if child.returncode == INPUT_ERROR_EXIT_STATUS:
        raise InputError(child.stdout.decode(errors="replace").strip())
    cause = "see its output"
    if child.returncode == _SIGKILL_EXIT_STATUS:
        cause = "it was killed, perhaps for lack of memory"
    raise InputError(f"recording {model_name} ended with status {child.returncode}: {cause}")
