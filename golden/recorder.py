"""Records a reference model into a golden directory.

python -m ttsconform.golden.recorder                             # records the committed smoke tier again
python -m ttsconform.golden.recorder MODEL DIRECTORY PARENT_PID  # the child process of `golden.cache`
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import groupby
from pathlib import Path

import psutil
from filelock import FileLock, Timeout
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from ttsconform.fixtures.errors import InputError
from ttsconform.fixtures.models.reference import Reference, Utterance
from ttsconform.fixtures.models.registry import MODELS, find_model, load_reference
from ttsconform.golden.cache import INPUT_ERROR_EXIT_STATUS
from ttsconform.golden.fingerprint import compute_fingerprint
from ttsconform.golden.format import FORMAT_VERSION, Manifest, Recording
from ttsconform.golden.recording.capture import (
    build_graph_template,
    build_op_recordings,
    build_stage_recording,
)
from ttsconform.golden.recording.eviction import evict_stale_goldens
from ttsconform.golden.recording.staging import WriteError, create_staging_directory
from ttsconform.golden.recording.writer import GoldenWriter
from ttsconform.golden.store import SMOKE_DIRECTORY

_INTERRUPTED_EXIT_STATUS = 130


def record_model(
    model_name: str,
    output_directory: Path,
    checkpoint: str | None = None,
    *,
    utterance: Utterance | None = None,
    templates_only: bool = False,
) -> None:
    """Record a model's golden into `output_directory`, which a failure leaves unchanged.

    `checkpoint` is a directory or a hub name with trained weights. `utterance` replaces the model's own
    input. With `templates_only`, the model is traced but not run, and no tensor is stored.
    """
    find_model(model_name)  # reject an unknown name before any directory is created
    with create_staging_directory(output_directory) as staging_directory:
        reference = load_reference(model_name, checkpoint, utterance)
        writer = GoldenWriter(staging_directory)
        with _show_progress(model_name, step_count=reference.run_count + 1) as advance_progress:
            recordings = () if templates_only else tuple(_record_runs(reference, writer, advance_progress))
            writer.flush()
            templates = tuple(build_graph_template(sweep) for sweep in reference.length_sweeps)
            advance_progress()
        user_data_hashes = writer.file_hashes.values() if checkpoint or utterance else ()
        manifest = Manifest(
            format=FORMAT_VERSION,
            model=model_name,
            weights="seeded" if templates_only else reference.weights,
            fingerprint=compute_fingerprint(model_name, user_data_hashes),
            sample_rate=reference.sample_rate,
            frame_samples=reference.samples_per_frame,
            files=writer.file_hashes,
            recordings=recordings,
            templates=templates,
            declared_true_widths=reference.has_true_widths,
            declared_stage_roles=dict(reference.stage_roles),
        )
        writer.save_manifest(manifest)


def fill_cache_entry(model_name: str, directory: Path) -> None:
    """Record a golden into its cache `directory` under the model's lock, unless another process did so."""
    model_directory = directory.parent
    try:
        model_directory.mkdir(parents=True, exist_ok=True)
        lock = FileLock(model_directory / "lock")
        try:
            lock.acquire(timeout=0)
        except Timeout:
            print(f"Waiting for another process that is recording {model_name}", file=sys.stderr)
            lock.acquire()
        try:
            if not directory.is_dir():
                evict_stale_goldens(model_directory)
                record_model(model_name, directory)
        finally:
            lock.release()
    except (OSError, WriteError) as error:
        message = f"the cache is unusable: {error}; set TTSCONFORM_CACHE to another directory"
        raise InputError(message) from error


def record_smoke_tier() -> None:
    """Replace the committed goldens in SMOKE_DIRECTORY."""
    for model_name, entry in MODELS.items():
        if entry.smoke_content:
            templates_only = entry.smoke_content == "templates"
            record_model(model_name, SMOKE_DIRECTORY / model_name, templates_only=templates_only)


def _record_runs(
    reference: Reference, writer: GoldenWriter, advance_progress: Callable[[], None]
) -> Iterator[Recording]:
    """Yield each stage's whole-stage recordings, and then its op recordings."""
    for _, stage_runs in groupby(reference.generate_runs(), key=lambda run: run.stage):
        runs_with_op_cases = []
        for run in stage_runs:
            if run.has_op_cases:
                runs_with_op_cases.append(run)
            yield build_stage_recording(run, writer)
            advance_progress()
        yield from build_op_recordings(runs_with_op_cases, writer)


@contextmanager
def _show_progress(model_name: str, step_count: int) -> Iterator[Callable[[], None]]:
    """Show a progress bar on stderr, and yield a function that advances it by one step."""
    columns = (TextColumn("{task.description}"), BarColumn(), TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as progress:
        task = progress.add_task(f"Recording {model_name}", total=step_count)
        yield lambda: progress.advance(task)


def _exit_with_parent(parent_pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        psutil.Process(parent_pid).wait()
    os._exit(1)


def _run_cache_child(model_name: str, directory: Path, parent_pid: int) -> int:
    """Fill one cache entry for the process `parent_pid`, and return the exit status."""
    threading.Thread(target=_exit_with_parent, args=[parent_pid], daemon=True).start()
    try:
        fill_cache_entry(model_name, directory)
    except InputError as error:
        sys.stdout.buffer.write(str(error).encode(errors="replace"))
        return INPUT_ERROR_EXIT_STATUS
    except KeyboardInterrupt:
        return _INTERRUPTED_EXIT_STATUS
    return 0


def main(argv: Sequence[str]) -> int:
    """Run one of the two commands in the module's docstring, and return the exit status."""
    match argv:
        case []:
            record_smoke_tier()
            return 0
        case [model_name, directory, parent_pid] if parent_pid.isdecimal():
            return _run_cache_child(model_name, Path(directory), int(parent_pid))
    print(__doc__, file=sys.stderr)
    return INPUT_ERROR_EXIT_STATUS


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
