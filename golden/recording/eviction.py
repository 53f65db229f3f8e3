"""Removes stale goldens and abandoned staging directories from the cache."""

import shutil
import time
from contextlib import suppress
from pathlib import Path

from ttsconform.golden.recording.staging import PARTIAL_MARKER

# How long a golden with another fingerprint may stay unused. The most recently used one may belong to
# another installed version. The others are kept only while a run may still be reading them.
MOST_RECENT_MAX_AGE_SECONDS = 7 * 24 * 3600
OTHER_MAX_AGE_SECONDS = 3600


def evict_stale_goldens(model_directory: Path) -> None:
    """Remove the stale entries in one model's cache directory. The caller holds the model's lock."""
    entries_by_age = sorted(
        (time.time() - path.stat().st_mtime, path)
        for path in model_directory.iterdir()
        if path.is_dir() and PARTIAL_MARKER not in path.name
    )
    for index, (age_seconds, path) in enumerate(entries_by_age):
        max_age_seconds = MOST_RECENT_MAX_AGE_SECONDS if index == 0 else OTHER_MAX_AGE_SECONDS
        if age_seconds > max_age_seconds:
            with suppress(OSError):  # rename first, so that a kill cannot leave an incomplete golden
                path.rename(f"{path}{PARTIAL_MARKER}stale")
    for path in model_directory.glob(f"*{PARTIAL_MARKER}*"):
        shutil.rmtree(path, ignore_errors=True)
