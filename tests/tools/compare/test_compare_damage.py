"""`compare` reports a damaged dump or map with a clear message, and never with a traceback."""

import random
import struct
import tracemalloc
from pathlib import Path

import gguf
import numpy as np
import pytest
from helpers.cli_runner import run_cli_in_process
from helpers.dump_writers import WRITERS

from ttsconform.fixtures.errors import InputError
from ttsconform.golden.store import goldens_for
from ttsconform.tools.compare.dump_reader import read_dump
from ttsconform.tools.compare.name_mapping import SHIPPED_MAPS, map_dump_names
from ttsconform.tools.compare.stage_comparison import group_stage_recordings

NARROW_MODEL = "qwen3-tts-narrow"
PROMPT_TENSORS = {"talker.prompt": np.ones((10, 64), np.float32)}
BOUNDARY_FRAGMENTS = [
    *(b"\0", b"\xff", b"\x7f", b"\xff\xff\xff\x7f", b"\0\0\0\0"),
    *(b"-", b"x", b"\t", b"\n", b"9" * 30, b'"'),
]
MAP_SYNTAX_FRAGMENTS = [
    b"{n}",
    b".T",
    b"[0]",
    b"[",
    b"]",
    b"(",
    b"\\",
    b"*",
    b"=",
    b"[prefill]\n",
    b"\\u0000",
]


@pytest.fixture
def dump_directory(tmp_path):
    directory = tmp_path / "prefill"
    directory.mkdir()
    return directory


def run_compare(dump_directory):
    return run_cli_in_process(dump_directory.parent, "compare", dump_directory, "--model", NARROW_MODEL)


def mutate_bytes(data, rng, fragments=BOUNDARY_FRAGMENTS):
    """Put one to three `fragments` into `data`. Each overwrites, inserts, replaces 9 bytes or truncates."""
    for _ in range(rng.randint(1, 3)):
        offset = rng.randrange(len(data) + 1)
        fragment = rng.choice([*fragments, rng.randbytes(1)])
        suffixes = [data[offset + len(fragment) :], data[offset:], data[offset + 9 :], b""]
        (suffix,) = rng.choices(suffixes, weights=[6, 1, 1, 1])
        data = data[:offset] + fragment + suffix
    return data


@pytest.mark.parametrize("file_format", WRITERS)
def test_truncated_file_is_reported(dump_directory, file_format):
    WRITERS[file_format](dump_directory, PROMPT_TENSORS)
    (tensor_path,) = (path for path in dump_directory.iterdir() if path.suffix not in (".tsv", ".json"))
    tensor_path.write_bytes(tensor_path.read_bytes()[:-37])
    completed = run_compare(dump_directory)
    assert completed.exit_status == 2
    assert f"cannot read {tensor_path}: it is truncated" in completed.output


class UnpickleDetector:
    """Creates `marker_path` when it is unpickled."""

    def __init__(self, marker_path):
        self.marker_path = marker_path

    def __reduce__(self):
        return Path.touch, (self.marker_path,)


@pytest.mark.parametrize("file_format", ["npy", "npz"])
def test_pickle_is_rejected_without_being_loaded(dump_directory, tmp_path, file_format):
    marker_path = tmp_path / "unpickled"
    WRITERS[file_format](dump_directory, {"talker.prompt": np.array([UnpickleDetector(marker_path)])})
    completed = run_compare(dump_directory)
    assert completed.exit_status == 2
    assert "it holds pickled objects, which are never loaded" in completed.output
    assert not marker_path.exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (PROMPT_TENSORS["talker.prompt"].tobytes(), "if it is bare f32 values, name it talker.prompt.f32"),
        (struct.pack("<3i", 2, 2**31 - 1, 2**31 - 1), "it is truncated: the shape"),
        (struct.pack("<2i", 1, 1) + bytes(8), "it is too long"),
        (b"", "it is truncated"),
    ],
    ids=["no header", "huge sizes", "extra bytes", "empty"],
)
def test_bin_file_with_inconsistent_header_is_reported(dump_directory, content, message):
    (dump_directory / "talker.prompt.bin").write_bytes(content)
    completed = run_compare(dump_directory)
    assert completed.exit_status == 2
    assert message in completed.output


@pytest.mark.parametrize(
    ("codes", "message"),
    [
        (np.full((3, 16), 32), "reach 32, and the table has 32 rows"),
        (np.full((3, 16), 0.5), "must be non-negative integers"),
        (np.full((3, 16), np.nan), "must be non-negative integers"),
        (np.zeros((3, 5)), "a frame has 16 codes"),
        (np.array(["a"]), "not real numbers"),
    ],
)
def test_invalid_codes_are_reported(dump_directory, codes, message):
    WRITERS["npy"](dump_directory, {"codes-full": codes, "output-audio": np.zeros(144)})
    completed = run_compare(dump_directory)
    assert completed.exit_status == 2
    assert message in completed.output


def test_gguf_array_longer_than_file_is_rejected(dump_directory):
    WRITERS["gguf"](dump_directory, PROMPT_TENSORS)
    path = dump_directory / "all.gguf"
    valid_array = struct.pack("<Q3i", 3, 1, 2, 3)
    oversized_array = struct.pack("<Q3i", 2**62, 1, 2, 3)
    path.write_bytes(path.read_bytes().replace(valid_array, oversized_array))
    assert "it is shorter than its header declares" in run_compare(dump_directory).output


@pytest.mark.parametrize("has_tokenizer", [False, True])
def test_model_gguf_is_ignored(dump_directory, has_tokenizer):
    WRITERS["npy"](dump_directory, PROMPT_TENSORS)
    writer = gguf.GGUFWriter(dump_directory / "model.gguf", "qwen3-tts")
    if has_tokenizer:
        writer.add_token_list([str(token_id) for token_id in range(110_000)])
    writer.add_tensor("output.weight", np.ones((2, 2), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert list(read_dump(dump_directory)) == ["talker.prompt"]


def test_huge_tensor_of_wrong_shape_is_refused_without_being_read(dump_directory):
    np.lib.format.open_memmap(dump_directory / "talker.prompt.npy", "w+", np.float32, (2**14, 2**14))
    tracemalloc.start()
    completed = run_compare(dump_directory)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert completed.exit_status == 2
    assert "it has the wrong shape" in completed.output
    assert peak_bytes < 2**28


def test_audio_without_codes_is_not_checked(dump_directory):
    WRITERS["bin_with_header"](dump_directory, {"output-audio": np.zeros(144)})
    completed = run_compare(dump_directory)
    assert completed.exit_status == 1
    assert completed.get_verdicts() == {"not-run"}
    assert "the dump lacks codes-full" in completed.output


@pytest.mark.parametrize("file_format", WRITERS)
@pytest.mark.filterwarnings("ignore")  # the format libraries warn about mutated headers
def test_mutated_dump_is_read_or_rejected(dump_directory, file_format):
    WRITERS[file_format](dump_directory, {"a": np.arange(6, dtype=np.float32).reshape(2, 3)})
    original_contents = {path: path.read_bytes() for path in sorted(dump_directory.iterdir())}
    rng = random.Random(0)
    rejected_count = 0
    for _ in range(200):
        path = rng.choice(list(original_contents))
        path.write_bytes(mutate_bytes(original_contents[path], rng))
        try:
            assert all(tensor.load_values().size < 100 for tensor in read_dump(dump_directory).values())
        except InputError as error:
            assert str(dump_directory) in str(error)
            rejected_count += 1
        path.write_bytes(original_contents[path])
    assert 20 < rejected_count < 200


def test_mutated_map_is_read_or_rejected(tmp_path):
    (golden,) = goldens_for("smoke", [NARROW_MODEL])
    graphs = {stage: variants[0].graph for stage, variants in group_stage_recordings(golden).items()}
    dump_names = {
        "talker-input-embed",
        "a/talker-hidden-prefill-l01",
        "frame000_codepred_logits_step03",
        "codec_pcm",
    }
    map_path = tmp_path / "map.toml"
    rng = random.Random(0)
    rejected_count = 0
    for _ in range(400):
        content = rng.choice(list(SHIPPED_MAPS.values())).read_bytes()
        map_path.write_bytes(mutate_bytes(content, rng, [*BOUNDARY_FRAGMENTS, *MAP_SYNTAX_FRAGMENTS]))
        try:
            assert map_dump_names(dump_names, graphs, str(map_path), graphs).used_dump_names <= dump_names
        except InputError as error:
            assert str(map_path) in str(error)
            rejected_count += 1
    assert 40 < rejected_count < 400
