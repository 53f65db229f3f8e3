"""Writes the manifest of a golden that holds native graphs."""

import hashlib
from pathlib import Path

from ttsconform.golden.files import NATIVE_FILE_PATTERN, compute_sha256, write_manifest
from ttsconform.golden.format import NATIVE_FORMAT_VERSION, Manifest, NativeRecording
from ttsconform.golden.validation import validate_manifest

DEFAULT_SAMPLE_RATE = 24_000  # for playback; neither an ONNX file nor a trace declares one


def write_native_manifest(
    directory: Path, model_name: str, recording: NativeRecording, sample_rate: int = DEFAULT_SAMPLE_RATE
) -> None:
    """Hash the `native-*` files in `directory`, and write `golden.json` beside them."""
    file_hashes = {path.name: compute_sha256(path) for path in sorted(directory.glob(NATIVE_FILE_PATTERN))}
    manifest = Manifest(
        format=NATIVE_FORMAT_VERSION,
        model=model_name,
        weights="unknown",
        fingerprint=hashlib.sha256(" ".join(file_hashes.values()).encode()).hexdigest()[:16],
        sample_rate=sample_rate,
        frame_samples=0,
        files=file_hashes,
        recordings=(),
        templates=(),
        declared_true_widths=True,
        declared_stage_roles={},
        native=recording,
    )
    validate_manifest(manifest, {})
    write_manifest(directory, manifest)
