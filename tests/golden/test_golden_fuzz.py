"""An untrusted golden is either rejected with one clear message, or valid enough to run."""

import copy
import hashlib
import json
import random
import shutil

import numpy as np
import pytest
from helpers.golden_support import FORMAT_1_DIRECTORY, compute_relative_error, get_sources

from ttsconform.fixtures.errors import InputError
from ttsconform.fixtures.ops.oracle.propagation import compute_exact_outputs
from ttsconform.fixtures.ops.schemas import OPS
from ttsconform.fixtures.ops.seeding import create_seeded_sources
from ttsconform.golden.files import compute_sha256
from ttsconform.golden.size_limits import estimate_peak_bytes
from ttsconform.golden.store import open_golden

NUMBERS = [0, 1, -1, 2, 3, 7, 32, 0.5, -0.0, 1e-320, 1e308, 2**31 - 1, 2**31, 2**63, -(2**63), 10**400]
INVALID_NAMES = ["", "a\nb", "\x1b[2J", "../x", "é", "\ud800", "__import__('os')"]
STRINGS = [*INVALID_NAMES, "i32", "f16", "q4_k", "audio", *OPS]
OTHER_VALUES = [None, True, [], {}, [[]], [1] * 70, [2**40] * 3, float("nan")]


@pytest.fixture
def directory(tmp_path):
    return shutil.copytree(FORMAT_1_DIRECTORY, tmp_path / "un étranger's golden")


def write_with_checksum(directory, manifest):
    """Write any JSON object as the manifest, with a matching checksum."""
    checksum = hashlib.sha256(json.dumps(manifest | {"checksum": ""}).encode()).hexdigest()
    (directory / "golden.json").write_text(json.dumps(manifest | {"checksum": checksum}))


def walk_json(tree):
    """Yield (container, key) for every value in a JSON tree."""
    keys = list(tree) if isinstance(tree, dict) else range(len(tree))
    for key in keys:
        yield tree, key
        if isinstance(tree[key], dict | list):
            yield from walk_json(tree[key])


def mutate_json(tree, rng):
    """Replace, delete or rename one random value in `tree`."""
    locations = list(walk_json(tree))
    parent, key = rng.choice(locations)
    old_value = parent[key]
    selector = rng.random()
    if selector < 0.45 and isinstance(old_value, int | float | str):
        parent[key] = rng.choice(STRINGS if isinstance(old_value, str) else NUMBERS)
    elif selector < 0.7:
        values = [container[other_key] for container, other_key in locations]
        values_of_same_type = [value for value in values if type(value) is type(old_value)]
        parent[key] = copy.deepcopy(rng.choice(values_of_same_type))
    elif selector < 0.8:
        parent[key] = copy.deepcopy(rng.choice(OTHER_VALUES))
    else:
        del parent[key]
        if selector < 0.9 and isinstance(parent, dict):
            parent[rng.choice(STRINGS)] = old_value


def try_open_and_run(directory):
    """Return whether the golden opens. If so, the oracle must give its small graphs' declared shapes."""
    try:
        golden = open_golden(directory)
    except InputError as error:
        assert str(error).isprintable()
        return False
    workloads = [
        (recording.graph, get_sources(golden, recording)) for recording in golden.manifest.recordings
    ]
    for template in golden.manifest.templates:
        for length in template.lengths or (1,):
            graph = template.build_graph(length)
            workloads.append((graph, create_seeded_sources(graph)))
    for graph, sources in workloads:
        if estimate_peak_bytes(graph) < 2**24:
            with np.errstate(all="ignore"):
                for name, values in compute_exact_outputs(graph, sources).items():
                    assert values.shape == graph.specs[name].shape
    return True


def fuzz_manifest(directory, seed, round_count):
    """Return how many of `round_count` mutated manifests open."""
    original_text = (FORMAT_1_DIRECTORY / "golden.json").read_text()
    rng = random.Random(seed)
    opened_count = 0
    for _ in range(round_count):
        manifest = json.loads(original_text)
        subtree = rng.choice([manifest, *manifest["recordings"], *manifest["outlines"] * 3])
        for _ in range(rng.choice([1, 1, 2])):
            mutate_json(subtree, rng)
        write_with_checksum(directory, manifest)
        opened_count += try_open_and_run(directory)
    return opened_count


def test_format_1_opens_with_unchanged_op_semantics(directory):
    golden = open_golden(directory)
    stages = [recording for recording in golden.manifest.recordings if recording.op is None]
    assert len({node.op for stage in stages for node in stage.graph.nodes}) == 22
    for stage in stages:
        for name, exact in compute_exact_outputs(stage.graph, get_sources(golden, stage)).items():
            assert compute_relative_error(golden.tensor(stage.oracle[name]), exact) < 1e-12
    assert [template.weight_type for template in golden.manifest.templates] == ["q8_0", "f32"]
    assert try_open_and_run(directory)


def test_mutated_manifests_are_rejected_or_runnable(directory):
    assert 20 < fuzz_manifest(directory, seed=0, round_count=600) < 200


def test_mutated_tensor_headers_are_rejected_or_runnable(directory):
    manifest = json.loads((directory / "golden.json").read_text())
    rng = random.Random(0)
    path = directory / min(manifest["files"])
    original = path.read_bytes()
    data_offset = 8 + int.from_bytes(original[:8], "little")
    opened_count = 0
    for _ in range(150):
        header = json.loads(original[8:data_offset])
        mutate_json(header, rng)
        encoded_header = json.dumps(header).encode()
        path.write_bytes(len(encoded_header).to_bytes(8, "little") + encoded_header + original[data_offset:])
        manifest["files"][path.name] = compute_sha256(path)
        write_with_checksum(directory, manifest)
        opened_count += try_open_and_run(directory)
    assert 0 < opened_count < 50


@pytest.mark.parametrize(
    "content",
    [b"[" * 100_000, b'{"format":1,"x":' + b"[" * 100_000, b"\xff\xfe{", b"null"],
    ids=["nested", "nested-field", "not-utf-8", "null"],
)
def test_invalid_json_is_rejected(directory, content):
    (directory / "golden.json").write_bytes(content)
    assert not try_open_and_run(directory)


def add_large_weights(graph):
    graph["inputs"] = {"latent": {"shape": [4, 40_000]}}
    graph["weights"] = {f"w{index}": {"shape": [40_000, 40_000]} for index in range(3)}
    graph["nodes"] = [
        {"op": "linear", "inputs": ["latent", name], "output": f"{name}.y"} for name in graph["weights"]
    ]
    graph["outputs"] = [node["output"] for node in graph["nodes"]]


def add_large_padding_and_stride(graph):
    convolution = next(node for node in graph["nodes"] if node["op"] == "conv1d")
    convolution["attrs"].update(pad_left=2**31 - 1, stride=2**31 - 1)


def add_large_attention_scores(graph):
    graph["inputs"] = {
        "latent": {"shape": [4, 4]},
        "q": {"shape": [100_000, 2]},
        "p": {"shape": [100_000], "dtype": "i32"},
    }
    attrs = {"head_dim": 2, "window": 0}
    graph["nodes"].append({"op": "attention", "inputs": ["q", "q", "q", "p"], "output": "y", "attrs": attrs})


@pytest.mark.parametrize(
    "edit_graph", [add_large_weights, add_large_padding_and_stride, add_large_attention_scores]
)
def test_graph_over_memory_limit_is_rejected(directory, edit_graph):
    manifest = json.loads((directory / "golden.json").read_text())
    edit_graph(manifest["outlines"][-1]["graph"])
    write_with_checksum(directory, manifest)
    with pytest.raises(InputError, match="needs memory over the limit of 12 GiB"):
        open_golden(directory)


@pytest.mark.parametrize("name", ["golden.json", "tensors-000.safetensors"])
def test_symlink_out_of_directory_is_rejected(directory, name):
    outside_path = (directory / name).rename(directory.parent / name)
    (directory / name).symlink_to(outside_path)
    with pytest.raises(InputError, match=rf"{name}.* its directory"):
        open_golden(directory)
