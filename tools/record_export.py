"""`ttsconform record --export`: writes a model in files that another engine can load."""

import shutil
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
from safetensors import SafetensorError
from safetensors.numpy import save_file

from ttsconform.fixtures.errors import InputError
from ttsconform.fixtures.models.registry import MODELS
from ttsconform.golden.store import Golden

LISTING_FILE_NAME = "ttsconform-export.txt"  # the paths that an export wrote, which the next may replace
RELEASE_DIRECTORY_NAME = "checkpoints"


def _validate_export_directory(output_directory: Path) -> None:
    """Raise InputError unless `output_directory` is absent, or holds only what an earlier export wrote."""
    if output_directory.exists() and not output_directory.is_dir():
        raise InputError(f"cannot export into {output_directory}: it is not a directory")
    listing_path = output_directory / LISTING_FILE_NAME
    exported_paths = listing_path.read_text("utf-8", "replace").splitlines() if listing_path.is_file() else []
    for path in output_directory.rglob("*"):
        if path.relative_to(output_directory).as_posix() not in exported_paths:
            raise InputError(
                f"cannot export into {output_directory}: it holds {path}, which no export wrote; "
                "choose a new or empty directory"
            )


def export_stages(golden: Golden, output_directory: Path) -> None:
    """Replace the content of `output_directory` with an export of `golden`, and print how to use it."""
    _validate_export_directory(output_directory)
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
        old_paths = list(output_directory.iterdir())
        with TemporaryDirectory(prefix=".partial-", dir=output_directory) as directory_name:
            staging_directory = Path(directory_name)
            _write_stages(golden, staging_directory)
            release_lines = _write_release(golden, staging_directory, output_directory)
            _replace_content(output_directory, old_paths, staging_directory)
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot export into {output_directory}: {error}") from error
    for line in release_lines:
        print(line)


def _write_stages(golden: Golden, output_directory: Path) -> None:
    """Write all weights into one safetensors file, and each whole-stage recording's inputs and graph."""
    recordings = [recording for recording in golden.manifest.recordings if recording.op is None]
    weights = {
        name: golden.tensor(recording.tensors[name])
        for recording in recordings
        for name in recording.graph.weights
    }
    save_file(weights, output_directory / "weights.safetensors")
    for recording in recordings:
        stem = f"{recording.stage}.{recording.name}"
        inputs = {name: golden.tensor(recording.tensors[name]) for name in recording.graph.inputs}
        save_file(inputs, output_directory / f"{stem}.inputs.safetensors")
        graph_json = msgspec.json.format(msgspec.json.encode(recording.graph))
        (output_directory / f"{stem}.graph.json").write_bytes(graph_json)


def _write_release(golden: Golden, staging_directory: Path, output_directory: Path) -> list[str]:
    """Write the released layout of a seeded Qwen3-TTS. A trained one's checkpoint already has it."""
    model = MODELS.get(golden.manifest.model)
    if not model or model.module_name != "qwen3_tts.pipeline" or golden.manifest.weights != "seeded":
        return []
    if not find_spec("torch"):
        return ["No checkpoint in the released layout was written: that needs ttsconform's extra `torch`"]
    from ttsconform.fixtures.models.qwen3_tts.release import write_release  # imports torch
    from ttsconform.fixtures.models.qwen3_tts.text_tokenizer import DEFAULT_TEXT

    name = write_release(golden.manifest.model, staging_directory / RELEASE_DIRECTORY_NAME)
    return [
        f"Its checkpoint, in the released layout: {output_directory / RELEASE_DIRECTORY_NAME / name}",
        f"Synthesize this text, in English with the speaker ryan: {DEFAULT_TEXT}",
    ]


def _replace_content(output_directory: Path, old_paths: list[Path], staging_directory: Path) -> None:
    paths = sorted(path.relative_to(staging_directory).as_posix() for path in staging_directory.rglob("*"))
    (staging_directory / LISTING_FILE_NAME).write_text("\n".join([LISTING_FILE_NAME, *paths, ""]), "utf-8")
    for path in old_paths:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
    for path in list(staging_directory.iterdir()):
        path.rename(output_directory / path.name)
