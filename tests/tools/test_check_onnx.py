"""`check MODEL.onnx` and `record --onnx` as users call them, with files as users save them."""

import json
import os
import resource
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers.cli_runner import COMMAND, run_cli, run_cli_in_process
from helpers.onnx_support import build_model

from ttsconform.fixtures.native.onnx.model import FEED_FILE_PATTERN, read_feed
from ttsconform.golden.store import open_golden

MEMORY_CAP_BYTES = 2 * 10**9
RECORD = ("record", "--onnx", "model.onnx", "--inputs", "inputs.json")


def write_model(path, op="Tanh"):
    path.parent.mkdir(exist_ok=True)
    onnx.save(build_model(f"f = Cast<to=1>(ids) y = {op}(f)", "(int32[N] ids) => (float[N] y)"), path)


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_model(tmp_path / "model.onnx")
    (tmp_path / "inputs.json").write_text('{"ids": [1.0, -2, 3]}')
    return tmp_path


def test_check_and_replay_agree_on_nan_and_printed_commands_work(directory):
    write_model(directory / "my vöice.onnx", op="Sqrt")
    options = ["--backend", "ort-cpu", "--no-timing"]
    checked = run_cli(directory, "check", "my vöice.onnx", "--inputs", "inputs.json", *options)
    assert checked.exit_status == 1, checked.output
    assert "2 of 2 nodes (100%)" in checked.output
    verdicts = {result["id"]: result["verdict"] for result in checked.run["results"]}
    (failure,) = checked.get_results(verdict="wrong")
    assert failure["id"] == "my.vöice/graph/stage/whole/native/f32"
    assert "from y (Sqrt) on" in failure["message"]
    replayed = run_cli(directory, *shlex.split(failure["replay"])[1:])
    assert "from y (Sqrt) on" in replayed.output

    recorded = run_cli_in_process(directory, "record", "--onnx", "my vöice.onnx", "--inputs", "inputs.json")
    _, *argv = shlex.split(recorded.output.rpartition("Replay it with:")[2])
    results = run_cli(directory, *argv, *options, "--out", "second/ttsconform-results")
    results.directory /= "second"
    assert {result["id"]: result["verdict"] for result in results.run["results"]} == verdicts


@pytest.mark.parametrize(
    ("stem", "name"), [("日本語", "日本語"), ("中文", "中文"), ("हिंदी", "हu093fu0902दu0940")]
)
def test_model_name_stays_whole(directory, stem, name):
    write_model(directory / f"{stem}.onnx")
    run_cli_in_process(directory, "record", "--onnx", f"{stem}.onnx", "--inputs", "inputs.json")
    assert open_golden(directory / f"{stem}-golden").manifest.model == name


def test_second_model_with_the_same_name_is_refused(directory):
    write_model(directory / "b/model.onnx", op="Sin")
    assert run_cli_in_process(directory, *RECORD).exit_status == 0
    manifest = open_golden(directory / "model-golden").manifest
    result = run_cli_in_process(directory, "record", "--onnx", "b/model.onnx", "--inputs", "inputs.json")
    assert (result.exit_status, "the golden of another model" in result.output) == (2, True)
    assert open_golden(directory / "model-golden").manifest == manifest
    assert run_cli_in_process(directory, *RECORD).exit_status == 0


def test_stored_golden_of_format_2_runs(tmp_path):
    golden = Path(__file__).parents[1] / "formats" / "golden-2"
    command = run_cli(tmp_path, "run", "--golden", str(golden), "--backend", "ort-cpu", "--no-timing")
    assert command.exit_status == 0, command.output
    assert "2 of 2 nodes (100%)" in command.output


def test_ids_written_as_floats_are_read(directory):
    run_cli_in_process(directory, *RECORD)
    ids = read_feed(directory / "model-golden" / FEED_FILE_PATTERN.format(index=0))["ids"]
    assert (ids.dtype, ids.tolist()) == (np.int32, [1, -2, 3])


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("inputs.json", {"ids": [4294967297]}, "4294967297 is not a value of int32"),
        ("inputs.json", {"ids": [1.5]}, "1.5 is not a value of int32"),
        ("inputs.json", [], "holds no inputs"),
        ("inputs.txt", {"ids": [1]}, "JSON is read only from a file named .json"),
    ],
)
def test_invalid_inputs_are_refused(directory, file_name, content, message):
    (directory / file_name).write_text(json.dumps(content))
    result = run_cli_in_process(
        directory, "check", "model.onnx", "--inputs", file_name, "--backend", "ort-cpu"
    )
    assert result.exit_status == 2
    assert message in result.output


def write_npz_header(path):
    with zipfile.ZipFile(path, "w") as archive, archive.open("ids.npy", "w") as member:
        np.lib.format.write_array_header_1_0(
            member, {"descr": "<i8", "fortran_order": False, "shape": (2**27,)}
        )


def write_sparse_file(path):
    with path.open("wb") as file:
        file.truncate(3 * 10**9)


@pytest.mark.parametrize(
    ("option", "file_name", "write_file", "message"),
    [
        ("--inputs", "huge.npz", write_npz_header, "it declares 134,217,728 values"),
        ("--inputs", "huge.json", write_sparse_file, "the limit of 32 MiB"),
        ("--onnx", "huge.onnx", write_sparse_file, "the format's limit"),
    ],
)
def test_oversized_file_is_refused_under_a_memory_cap(directory, option, file_name, write_file, message):
    write_file(directory / file_name)
    process = subprocess.run(
        [*COMMAND, *RECORD, option, file_name],
        capture_output=True,
        text=True,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP_BYTES, MEMORY_CAP_BYTES)),
    )
    assert process.returncode == 2, process.stderr
    assert message in process.stderr


def test_engines_load_with_telemetry_off(tmp_path):
    script = """
import os, sys
from ttsconform.runners import openvino, ort
ort.create("cpu")
openvino.create("CPU")
assert os.environ["ORT_DISABLE_TELEMETRY"] == "1" and "openvino_telemetry" not in sys.modules
"""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("ORT_", "XDG_"))}
    subprocess.run([sys.executable, "-c", script], env=environment | {"HOME": str(tmp_path)}, check=True)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
