"""The committed smoke tier matches the current recorder, and is sensitive to the faults that it targets."""

import numpy as np
import pytest
from helpers.golden_support import (
    NARROW_MODEL,
    STAGE_NAMES,
    compute_relative_error,
    find_stage_recording,
    get_sources,
    read_inputs,
    read_reference_outputs,
    start_python,
)
from msgspec.structs import replace

from ttsconform.fixtures.models.registry import load_reference
from ttsconform.fixtures.ops.oracle.propagation import compute_exact_outputs
from ttsconform.fixtures.ops.schemas import OPS
from ttsconform.fixtures.ops.seeding import create_seeded_sources
from ttsconform.golden.recorder import record_model
from ttsconform.golden.store import SMOKE_DIRECTORY, goldens_for, open_golden

STALE_MESSAGE = "the smoke tier is out of date: run `python -m ttsconform.golden.recorder`"
F16_MAX = 65504


@pytest.fixture(scope="module")
def smoke_goldens():
    return {golden.manifest.model: golden for golden in goldens_for("smoke", [])}


@pytest.fixture
def narrow_golden(smoke_goldens):
    return smoke_goldens[NARROW_MODEL]


def list_stage_recordings(golden):
    return [recording for recording in golden.manifest.recordings if recording.op is None]


def test_smoke_tier_is_small_and_opens_without_torch():
    assert sum(path.stat().st_size for path in SMOKE_DIRECTORY.glob("*/*")) <= 5_000_000
    code = "import sys; sys.modules['torch'] = None; from ttsconform.golden.store import goldens_for\n"
    output, errors = start_python(code + "print(len(goldens_for('smoke', [])))").communicate()
    assert output.strip() == str(len(list(SMOKE_DIRECTORY.iterdir()))), errors


def test_smoke_tier_has_every_op_and_stage(smoke_goldens, narrow_golden):
    manifests = [golden.manifest for golden in smoke_goldens.values()]
    graphs = [part.graph for manifest in manifests for part in (*manifest.recordings, *manifest.templates)]
    assert {node.op for graph in graphs for node in graph.nodes} == set(OPS)
    assert [recording.stage for recording in list_stage_recordings(narrow_golden)] == [
        "prefill",
        *STAGE_NAMES,
    ]
    assert [template.stage for template in smoke_goldens["qwen3-tts-0.6b"].manifest.templates] == STAGE_NAMES


def test_recordings_are_up_to_date(narrow_golden, tmp_path):
    record_model(NARROW_MODEL, tmp_path / "fresh")
    fresh_golden = open_golden(tmp_path / "fresh")
    assert len(fresh_golden.manifest.recordings) == len(narrow_golden.manifest.recordings), STALE_MESSAGE
    for old, new in zip(narrow_golden.manifest.recordings, fresh_golden.manifest.recordings, strict=True):
        for field in ("stage", "op", "call_count", "frame_count"):
            assert getattr(old, field) == getattr(new, field), STALE_MESSAGE
        if old.op is None:
            assert old.graph == new.graph, STALE_MESSAGE
            old_outputs = read_reference_outputs(narrow_golden, old)
            new_outputs = read_reference_outputs(fresh_golden, new)
            for old_output, new_output in zip(old_outputs, new_outputs, strict=True):
                assert compute_relative_error(old_output, new_output) < 1e-4, STALE_MESSAGE


@pytest.mark.parametrize("model", ["qwen3-tts-0.6b", "piper"])
def test_templates_are_up_to_date(smoke_goldens, tmp_path, model):
    record_model(model, tmp_path / "fresh", templates_only=True)
    fresh_templates = open_golden(tmp_path / "fresh").manifest.templates
    assert fresh_templates == smoke_goldens[model].manifest.templates, STALE_MESSAGE


def test_stored_outputs_match_the_oracle(narrow_golden):
    for recording in list_stage_recordings(narrow_golden):
        exact_outputs = compute_exact_outputs(recording.graph, get_sources(narrow_golden, recording))
        for name, exact in exact_outputs.items():
            assert compute_relative_error(narrow_golden.tensor(recording.oracle[name]), exact) < 1e-12
            assert compute_relative_error(narrow_golden.tensor(recording.reference[name]), exact) < 1e-5


def test_stage_inputs_are_outputs_of_earlier_stages(narrow_golden):
    prefill, step, predictor, vocoder = (find_stage_recording(narrow_golden, stage) for stage in STAGE_NAMES)
    caches = [values for name, values in read_inputs(narrow_golden, step).items() if name.endswith("_cache")]
    for cache, written_rows in zip(caches, read_reference_outputs(narrow_golden, prefill)[2:], strict=True):
        np.testing.assert_array_equal(cache[: len(written_rows)], written_rows)
    logits, hidden = read_reference_outputs(narrow_golden, step)
    np.testing.assert_array_equal(read_inputs(narrow_golden, predictor)["talker_hidden"], hidden)
    predictor_outputs = read_reference_outputs(narrow_golden, predictor)
    expected_codes = [logits[0, :32].argmax(), *(output.argmax() for output in predictor_outputs)]
    vocoder_inputs = read_inputs(narrow_golden, vocoder)
    assert [vocoder_inputs[f"codes.{group}"][-1] for group in range(16)] == expected_codes


@pytest.mark.parametrize("stage", STAGE_NAMES)
def test_each_signature_has_one_recording_of_its_largest_call(narrow_golden, stage):
    def get_signature(graph, node):
        return node.op, str(node.attrs), tuple(graph.specs[name] for name in node.inputs)

    def compute_peak_activation(run, node):
        names = [name for name in (*node.inputs, node.output) if name not in run.graph.weights]
        return max(np.abs(run.values[name]).max() for name in names if run.graph.specs[name].dtype == "f32")

    recordings = [each for each in narrow_golden.manifest.recordings if each.stage == stage and each.op]
    recordings_by_signature = {get_signature(each.graph, each.graph.nodes[0]): each for each in recordings}
    assert len(recordings_by_signature) == len(recordings)
    stage_runs = (run for run in load_reference(NARROW_MODEL).generate_runs() if run.stage == stage)
    for run in stage_runs:
        signatures = [get_signature(run.graph, node) for node in run.graph.nodes]
        for node, signature in zip(run.graph.nodes, signatures, strict=True):
            recording = recordings_by_signature[signature]
            (output,) = compute_exact_outputs(recording.graph, get_sources(narrow_golden, recording)).values()
            inputs = read_inputs(narrow_golden, recording).values()
            activations = [output, *(values for values in inputs if values.dtype == np.float32)]
            recorded_peak = max(np.abs(values).max() for values in activations)
            assert compute_peak_activation(run, node) <= recorded_peak * 1.001 < F16_MAX
            assert recording.call_count == signatures.count(signature)


@pytest.mark.parametrize(
    ("stage", "op", "faulty_attrs"),
    [
        ("vocoder", "attention", {"window": 0}),
        ("vocoder", "clamp", {"low": -9.0, "high": 9.0}),
        ("vocoder", "rope", {"theta": 1e6}),
        ("prefill", "rope", {"theta": 1e4}),
        ("talker_step", "attention", {"window": 15}),
        ("code_predictor", "attention", {"window": 15}),
    ],
)
def test_stage_output_is_sensitive_to_a_wrong_attribute(narrow_golden, stage, op, faulty_attrs):
    recording = find_stage_recording(narrow_golden, stage)
    nodes = tuple(
        replace(node, attrs=node.attrs | faulty_attrs) if node.op == op else node
        for node in recording.graph.nodes
    )
    faulty_graph = replace(recording.graph, nodes=nodes)
    outputs = compute_exact_outputs(faulty_graph, get_sources(narrow_golden, recording))
    errors = [
        compute_relative_error(outputs[name], narrow_golden.tensor(recording.oracle[name]))
        for name in recording.output_kinds
    ]
    assert max(errors) > 1e-3


@pytest.mark.parametrize("model", ["qwen3-tts-0.6b", "piper"])
def test_vocoder_template_grows_by_frames_and_gives_nondegenerate_audio(smoke_goldens, model):
    manifest = smoke_goldens[model].manifest
    template = manifest.templates[-1]
    for length in template.lengths:
        graph = template.build_graph(length)
        assert graph.specs[graph.outputs[0]].shape == (1, length * manifest.frame_samples)
    (audio,) = compute_exact_outputs(template.graph, create_seeded_sources(template.graph)).values()
    assert audio.std() > 0.01
    assert np.mean(np.abs(audio) >= 1) < 0.5
