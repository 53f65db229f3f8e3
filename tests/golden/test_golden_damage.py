"""A damaged golden is rejected with one clear message, before any backend receives it."""

import json
import random
import shutil

import msgspec
import numpy as np
import pytest
from helpers.golden_support import NARROW_DIRECTORY
from safetensors.numpy import load, save

from ttsconform.fixtures.errors import InputError
from ttsconform.golden.files import compute_sha256, write_manifest
from ttsconform.golden.format import Manifest
from ttsconform.golden.store import SMOKE_DIRECTORY, open_golden

TENSOR_FILE = "tensors-000.safetensors"


@pytest.fixture
def directory(tmp_path):
    return shutil.copytree(NARROW_DIRECTORY, tmp_path / "golden")


def edit_manifest(directory, edit):
    """Apply `edit` to the manifest's JSON and update the checksum, as a faulty writer would."""
    manifest = json.loads((directory / "golden.json").read_text())
    edit(manifest)
    write_manifest(directory, msgspec.convert(manifest, Manifest))


def get_error_message(directory):
    with pytest.raises(InputError) as exception_info:
        open_golden(directory)
    message = str(exception_info.value)
    assert str(directory) in message
    assert "\n" not in message
    return message


def find_recording(manifest, op):
    return next(recording for recording in manifest["recordings"] if recording.get("op") == op)


def find_node(manifest, op):
    return find_recording(manifest, op)["graph"]["nodes"][0]


def test_valid_edited_golden_opens(directory):
    edit_manifest(directory, lambda manifest: manifest["recordings"].pop())
    original_recordings = open_golden(NARROW_DIRECTORY).manifest.recordings
    assert open_golden(directory).manifest.recordings == original_recordings[:-1]


@pytest.mark.parametrize("name", ["golden.json", TENSOR_FILE])
def test_bit_flip_or_truncation_is_detected(directory, name):
    original = (directory / name).read_bytes()
    rng = random.Random(0)
    for offset in [0, len(original) - 1, len(original) - 10, *rng.sample(range(len(original)), 25)]:
        flipped = bytearray(original)
        flipped[offset] ^= 1 << rng.randrange(8)
        for damaged in (flipped, original[:offset]):
            (directory / name).write_bytes(damaged)
            assert f"{name} is damaged" in get_error_message(directory)


def test_missing_file_is_named(directory):
    (directory / TENSOR_FILE).unlink()
    assert f"{TENSOR_FILE} is missing" in get_error_message(directory)
    (directory / "golden.json").unlink()
    assert "has no golden.json" in get_error_message(directory)
    assert "not a directory" in get_error_message(directory / "absent")


def test_oversized_manifest_is_rejected(directory):
    with (directory / "golden.json").open("r+b") as file:
        file.truncate(65 * 2**20)
    assert "over the limit of 64 MiB" in get_error_message(directory)


def test_invalid_safetensors_header_is_rejected_despite_matching_hash(directory):
    (directory / TENSOR_FILE).write_bytes(b"\xff" * 64)
    file_hash = compute_sha256(directory / TENSOR_FILE)
    edit_manifest(directory, lambda manifest: manifest["files"].update({TENSOR_FILE: file_hash}))
    assert "header" in get_error_message(directory)


def test_tensor_file_outside_directory_is_rejected(directory):
    outside_path = shutil.copy(directory / TENSOR_FILE, directory.parent / TENSOR_FILE)
    for name in (f"../{TENSOR_FILE}", str(outside_path), f"..\\{TENSOR_FILE}"):
        files = {name: compute_sha256(outside_path)}
        edit_manifest(directory, lambda manifest, files=files: manifest.update(files=files))
        assert "not a safetensors or native file inside its directory" in get_error_message(directory)


def use_reference_as_oracle(manifest):
    recording = find_recording(manifest, None)
    recording["oracle"] = recording["reference"]


# Each key is the expected message, and `m` is the manifest's JSON.
MANIFEST_EDITS = {
    "has format 3": lambda m: m.update(format=3),
    "nothing to run": lambda m: m.update(recordings=[]),
    "the same name": lambda m: m["recordings"].append(m["recordings"][-1]),
    "other than letters": lambda m: find_recording(m, "linear").update(name="../x"),
    "the name '../stage'": lambda m: m.update(stage_roles={"../stage": "vocoder"}),
    "(fft) is malformed": lambda m: find_node(m, "linear").update(op="fft"),
    "(linear) is malformed": lambda m: find_node(m, "linear")["inputs"].reverse(),
    "(gelu) is malformed": lambda m: find_node(m, "gelu").update(extra_outputs=["second"]),
    "the name '../second'": lambda m: find_node(m, "gelu").update(extra_outputs=["../second"]),
    "has stride = -1": lambda m: find_node(m, "conv1d")["attrs"].update(stride=-1),
    "has pad_left = 0.5": lambda m: find_node(m, "conv1d")["attrs"].update(pad_left=0.5),
    "has eps = '1'": lambda m: find_node(m, "rms_norm")["attrs"].update(eps="1"),
    "over the limit of 2,147,483,647": lambda m: find_node(m, "conv1d")["attrs"].update(pad_left=2**30),
    "outputs are not those": lambda m: find_recording(m, "linear")["graph"].update(outputs=["absent"]),
    "is not one 'gelu'": lambda m: find_recording(m, "linear").update(op="gelu"),
    "is missing, not f32": lambda m: find_recording(m, "linear")["tensors"].popitem(),
    "lists tensors that its graph lacks": lambda m: find_recording(m, "linear")["tensors"].update(x="absent"),
    "is f32[1, 96], not f64[1, 96]": use_reference_as_oracle,
    "belongs to no output": lambda m: find_recording(m, None).update(meanings={"absent": "audio"}),
}
TEMPLATE_EDITS = {
    "not positive and increasing": lambda template: template["lengths"].reverse(),
    "both lengths and growth": lambda template: template.pop("growth"),
    "`growth` is not an input": lambda template: template["growth"].update(absent=[1]),
    "cannot grow by": lambda template: template["growth"].update(latent=[0, -1]),
    "is malformed": lambda template: template["growth"].update(latent=[1, 1]),
    "over the limit": lambda template: template["lengths"].append(10**9),
}


@pytest.mark.parametrize("message", MANIFEST_EDITS)
def test_malformed_recording_is_reported(directory, message):
    edit_manifest(directory, MANIFEST_EDITS[message])
    assert message in get_error_message(directory)


@pytest.mark.parametrize("message", TEMPLATE_EDITS)
def test_malformed_template_is_reported(tmp_path, message):
    directory = shutil.copytree(SMOKE_DIRECTORY / "piper", tmp_path / "golden")
    edit_manifest(directory, lambda manifest: TEMPLATE_EDITS[message](manifest["outlines"][0]))
    assert message in get_error_message(directory)


@pytest.mark.parametrize(("op", "table_input_index"), [("embedding", 0), ("kv_write", 0), ("attention", 1)])
@pytest.mark.parametrize("side", ["below", "above"])
def test_out_of_range_index_is_rejected(directory, op, table_input_index, side):
    def insert_invalid_indices(manifest):
        recording = find_recording(manifest, op)
        input_names = find_node(manifest, op)["inputs"]
        specs = recording["graph"]["inputs"] | recording["graph"]["weights"]
        index = -1 if side == "below" else specs[input_names[table_input_index]]["shape"][0]
        tensors = load((directory / TENSOR_FILE).read_bytes())
        tensors["invalid"] = np.full(specs[input_names[-1]]["shape"], index, np.int32)
        (directory / TENSOR_FILE).write_bytes(save(tensors))
        recording["tensors"][input_names[-1]] = "invalid"
        manifest["files"][TENSOR_FILE] = compute_sha256(directory / TENSOR_FILE)

    edit_manifest(directory, insert_invalid_indices)
    assert "has an index outside the" in get_error_message(directory)
