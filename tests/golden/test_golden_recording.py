"""Recording into a user's directory and into the cache."""

import ast
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from helpers.golden_support import FORMAT_1_DIRECTORY, NARROW_DIRECTORY, NARROW_MODEL, start_python
from safetensors.numpy import load_file

from ttsconform.fixtures import models
from ttsconform.fixtures.errors import InputError
from ttsconform.fixtures.models.registry import MODELS
from ttsconform.golden.cache import ensure_cached_golden
from ttsconform.golden.fingerprint import CAPTURE_SOURCE, compute_fingerprint, list_model_sources
from ttsconform.golden.recorder import record_model
from ttsconform.golden.recording import capture
from ttsconform.golden.store import goldens_for, open_golden

MODELS_DIRECTORY = Path(models.__file__).parent
CACHE_CLIENT_CODE = f"""
import sys
from ttsconform.fixtures.errors import InputError
from ttsconform.golden.cache import ensure_cached_golden
try:
    print(ensure_cached_golden({NARROW_MODEL!r}), "torch" in sys.modules)
except InputError as error:
    print(error)
"""


@pytest.fixture
def populated_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TTSCONFORM_CACHE", str(tmp_path))
    for model_name in MODELS:
        shutil.copytree(
            FORMAT_1_DIRECTORY, tmp_path / "goldens" / model_name / compute_fingerprint(model_name)
        )
    return tmp_path


def list_file_names(directory):
    return sorted(path.name for path in directory.iterdir())


def list_imported_model_files(path):
    """Return the files under fixtures/models that `path` imports."""
    imported_paths = []
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith(models.__name__):
            module_path = MODELS_DIRECTORY.joinpath(*node.module.split(".")[3:])
            if module_path.is_dir():
                imported_paths += [module_path / f"{alias.name}.py" for alias in node.names]
            else:
                imported_paths.append(module_path.with_suffix(".py"))
    return imported_paths


def test_tensors_are_deduplicated():
    tensors = [
        tensor for path in NARROW_DIRECTORY.glob("*.safetensors") for tensor in load_file(path).values()
    ]
    assert len({(tensor.shape, tensor.tobytes()) for tensor in tensors}) == len(tensors) > 100


def test_unknown_model_or_tier_lists_valid_names(tmp_path):
    for call in (lambda: goldens_for("smoke", ["qwen"]), lambda: record_model("qwen", tmp_path)):
        with pytest.raises(InputError, match=r"unknown model 'qwen'.*qwen3-tts-0\.6b.*piper"):
            call()
    with pytest.raises(InputError, match=r"unknown tier 'huge'.*smoke, standard, full"):
        goldens_for("huge", [])


def test_uncommitted_goldens_come_from_the_cache(populated_cache):
    def get_cached_models(tier, *model_names):
        directories = [golden.directory for golden in goldens_for(tier, model_names)]
        assert not model_names or len(directories) == len(set(model_names))
        return {path.parent.name for path in directories if path.is_relative_to(populated_cache)}

    assert not get_cached_models("smoke")
    assert get_cached_models("smoke", "piper", "qwen3-tts-1.7b", "qwen3-tts-1.7b") == {"qwen3-tts-1.7b"}
    assert get_cached_models("standard", "piper", NARROW_MODEL) == {"piper"}
    assert get_cached_models("full") == set(MODELS) - {NARROW_MODEL}
    assert get_cached_models("standard") == set(MODELS) - {NARROW_MODEL, "qwen3-tts-1.7b"}


def test_fingerprint_covers_transitive_imports_and_no_other_model():
    sources = {name: set(list_model_sources(name)) for name in MODELS}
    for name, paths in sources.items():
        for path in paths:
            assert set(list_imported_model_files(path)) <= paths, name
    assert MODELS_DIRECTORY / "piper.py" in sources["piper"] - sources[NARROW_MODEL]
    uncovered_paths = set(MODELS_DIRECTORY.rglob("[a-z]*.py")) - set().union(*sources.values())
    # No recording imports these: the last three serve the export and the traced comparison.
    expected_names = {"registry.py", "release.py", "stage_graphs.py", "text_tokenizer.py"}
    assert {path.name for path in uncovered_paths} == expected_names
    assert "torch_ops.py" in {path.name for path in sources[NARROW_MODEL]}
    assert CAPTURE_SOURCE.samefile(capture.__file__)


def test_store_imports_no_recorder_and_no_engine():
    code = "import sys, ttsconform.golden.store; print(*sys.modules)"
    output, errors = start_python(code).communicate()
    module_names = output.split()
    assert "ttsconform.golden.store" in module_names, errors
    forbidden_prefixes = ("ttsconform.golden.record", "ttsconform.golden.foreign", "ttsconform.runners")
    assert not [name for name in module_names if name.startswith(forbidden_prefixes)]
    assert not {"torch", "onnx", "onnxruntime"} & set(module_names)


def test_replacing_a_golden_removes_old_files_and_staging_directories(tmp_path, monkeypatch):
    directory = shutil.copytree(NARROW_DIRECTORY, tmp_path / "golden")
    (directory / "tensors-099.safetensors").write_text("of a larger model")
    (directory / ".partial-killed").mkdir()
    monkeypatch.chdir(directory)
    record_model(NARROW_MODEL, Path())
    assert list_file_names(directory) == sorted(["golden.json", *open_golden(directory).manifest.files])


@pytest.mark.parametrize("file_name", ["notes.txt", "golden.json", "tensors-000.safetensors"])
def test_unrelated_file_is_never_overwritten(tmp_path, file_name):
    (tmp_path / file_name).write_text("{}")
    for output_directory in (tmp_path, tmp_path / file_name):
        with pytest.raises(InputError, match="is not just a golden"):
            record_model(NARROW_MODEL, output_directory)
    assert list_file_names(tmp_path) == [file_name]
    assert (tmp_path / file_name).read_text() == "{}"


def test_failed_recording_keeps_the_old_golden(tmp_path):
    directory = shutil.copytree(NARROW_DIRECTORY, tmp_path / "golden")
    with pytest.raises(InputError, match="checkpoint"):
        record_model(NARROW_MODEL, directory, str(tmp_path))
    assert open_golden(directory).manifest == open_golden(NARROW_DIRECTORY).manifest
    assert list_file_names(directory) == list_file_names(NARROW_DIRECTORY)


def test_concurrent_first_uses_record_once_in_a_child_and_evict_stale_entries(tmp_path):
    model_directory = tmp_path / "goldens" / NARROW_MODEL
    age_hours_by_name = {"abc.partial-killed": 0, "in-use": 0, "also-in-use": 0.5, "unused": 2}
    for name, age_hours in age_hours_by_name.items():
        (model_directory / name).mkdir(parents=True)
        (model_directory / name / "tensors-000.safetensors").touch()
        last_use_time = time.time() - age_hours * 3600
        os.utime(model_directory / name, (last_use_time, last_use_time))
    clients = [start_python(CACHE_CLIENT_CODE, TTSCONFORM_CACHE=tmp_path) for _ in range(2)]
    outputs, errors = zip(*(client.communicate() for client in clients), strict=True)
    directory = model_directory / compute_fingerprint(NARROW_MODEL)
    assert [output.strip() for output in outputs] == [f"{directory} False"] * 2
    assert sum(f"Recording {NARROW_MODEL}" in text for text in errors) == 1
    remaining_names = {path.name for path in model_directory.iterdir() if path.is_dir()}
    assert remaining_names == {directory.name, "in-use", "also-in-use"}
    assert open_golden(directory).manifest.fingerprint == directory.name


def test_missing_torch_is_reported_with_installation_advice(tmp_path, monkeypatch):
    monkeypatch.setenv("TTSCONFORM_CACHE", str(tmp_path))
    monkeypatch.setitem(sys.modules, "torch", None)
    for call in (
        lambda: goldens_for("standard", []),
        lambda: record_model(NARROW_MODEL, tmp_path / "golden"),
    ):
        with pytest.raises(InputError, match="needs torch: install"):
            call()


def test_unusable_cache_error_names_the_environment_variable(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TTSCONFORM_CACHE", str(tmp_path / "file"))
    with pytest.raises(InputError, match=r"the cache is unusable.*TTSCONFORM_CACHE"):
        ensure_cached_golden(NARROW_MODEL)


@pytest.mark.skipif(sys.platform != "linux", reason="it drops root's write override with setpriv")
def test_read_only_cache_serves_hits_and_reports_misses(populated_cache):
    shutil.rmtree(populated_cache / "goldens" / NARROW_MODEL)
    for path in populated_cache.rglob("*"):
        path.chmod(0o555)
    code = "from ttsconform.golden.store import goldens_for; print(goldens_for('standard', ['piper']))"
    command = [sys.executable, "-c", code + CACHE_CLIENT_CODE]
    if os.geteuid() == 0:
        command = ["setpriv", "--bounding-set=-dac_override", *command]
    output = subprocess.check_output(command, text=True)
    assert compute_fingerprint("piper") in output
    assert "the cache is unusable: [Errno 13]" in output
    assert "set TTSCONFORM_CACHE" in output


@pytest.mark.skipif(sys.platform != "linux", reason="it uses fork and resource limits")
def test_cache_survives_kills_a_full_disk_and_concurrent_use():
    script = Path(__file__).parents[2] / "benchmarks" / "abuse_recording.py"
    table = subprocess.check_output([sys.executable, script, "--times", "1"], text=True)
    rows = [[int(cell) for cell in line.split()[-3:]] for line in table.splitlines()[1:]]
    round_counts, injected_counts, failed_counts = zip(*rows, strict=True)
    assert sum(round_counts) == 5
    assert sum(failed_counts) == 0
    assert sum(injected_counts) >= 2


def test_interrupted_replacement_is_detected_and_can_be_repeated(tmp_path, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    directory = shutil.copytree(FORMAT_1_DIRECTORY, tmp_path / "golden")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "rename", raise_interrupt)
        record_model(NARROW_MODEL, directory)
    with pytest.raises(InputError, match="is missing"):
        open_golden(directory)
    record_model(NARROW_MODEL, directory)
    assert open_golden(directory).manifest.model == NARROW_MODEL
