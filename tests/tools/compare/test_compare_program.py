"""`ttsconform compare -- COMMAND` on a small ggml engine that is correct, or has one mistake."""

import copy
import sys
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO

import msgspec
import numpy as np
import pytest
from helpers import ggml_engine
from helpers.cli_runner import RESULTS_DIRECTORY_NAME, CommandResult
from helpers.ggml_fork import requires_ggml_build
from helpers.golden_support import NARROW_MODEL
from msgspec.structs import replace
from safetensors.numpy import save_file

from ttsconform.tools.cli import main

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="tracing needs Linux")

FRAME_COUNT = 6  # more than the vocoder's window
STAGES = ("prefill", "talker_step", "code_predictor", "vocoder")
TEXT_TABLE = "talker.model.text_embedding.weight"


class Plan:
    """The graphs and weights that the engine runs. Tests edit a copy to inject a mistake."""

    def __init__(self, runs, text_ids, vocabulary_size):
        self.graphs = []
        self.weights = {name: run.values[name] for run in runs for name in run.graph.weights}
        table = np.zeros((vocabulary_size, self.weights[TEXT_TABLE].shape[1]), np.float32)
        table[list(text_ids)] = self.weights[TEXT_TABLE]
        self.weights[TEXT_TABLE] = table
        for run in runs:
            graph = run.graph
            indices = {
                name: run.values[name].tolist() for name, spec in graph.inputs.items() if spec.dtype == "i32"
            }
            if "text_ids" in indices:
                indices["text_ids"] = [text_ids[index] for index in indices["text_ids"]]
                table_spec = replace(graph.weights[TEXT_TABLE], shape=table.shape)
                graph = replace(graph, weights=graph.weights | {TEXT_TABLE: table_spec})
            if run.stage == "talker_step":
                cache_names = [node.output for node in graph.nodes if node.op == "kv_write"]
                graph = replace(graph, outputs=(*graph.outputs, *cache_names))
            self.graphs.append(ggml_engine.PlannedGraph(run.stage, graph, indices))

    def list_graphs(self, stage):
        return [planned for planned in self.graphs if planned.stage == stage]

    def edit_node(self, stage, name, edit):
        for planned in self.list_graphs(stage):
            nodes = tuple(edit(node) if node.output == name else node for node in planned.graph.nodes)
            assert nodes != planned.graph.nodes
            planned.graph = replace(planned.graph, nodes=nodes)

    def set_attrs(self, stage, name, **attrs):
        self.edit_node(stage, name, lambda node: replace(node, attrs={**node.attrs, **attrs}))


@pytest.fixture(scope="module")
def correct_plan():
    """A greedy, streaming generation of the narrow model."""
    from ttsconform.fixtures.models.attention import pad_caches
    from ttsconform.fixtures.models.qwen3_tts.config import CONFIGS
    from ttsconform.fixtures.models.qwen3_tts.prompt import build_prompt
    from ttsconform.fixtures.models.qwen3_tts.ranges import WEIGHT_ADJUSTMENTS
    from ttsconform.fixtures.models.qwen3_tts.talker import Talker
    from ttsconform.fixtures.models.qwen3_tts.vocoder import run_vocoder
    from ttsconform.fixtures.models.weights import SeededWeights

    config = CONFIGS[NARROW_MODEL]

    def select_code(logits):
        return int(logits[0, : config.vocoder.codebook_size].argmax())

    weights = SeededWeights(WEIGHT_ADJUSTMENTS[NARROW_MODEL])
    prompt = build_prompt(config, is_streaming=True)
    text_ids = tuple(sorted({*prompt.text_ids, *prompt.trailing_text_ids}))
    talker = Talker(config, weights, text_ids)
    run, state = talker.run_prefill("streaming", prompt.text_ids, prompt.codec_ids)
    state = state._replace(caches=pad_caches(state.caches, 32))
    runs = []
    frames = []
    for index, text_id in enumerate(prompt.trailing_text_ids[:FRAME_COUNT]):
        predictor_run, codes = talker.run_code_predictor(state.hidden, select_code(state.logits), select_code)
        runs += [run, predictor_run]
        frames.append(codes)
        run, state = talker.run_step(codes, text_id, len(prompt.text_ids) + index, state.caches)
    return Plan(
        [*runs, run_vocoder(config.vocoder, weights, frames)], text_ids, config.talker.text_vocab_size
    )


@pytest.fixture
def plan(correct_plan):
    plan = copy.copy(correct_plan)
    plan.graphs = [replace(planned, indices=dict(planned.indices)) for planned in plan.graphs]
    plan.weights = dict(plan.weights)
    return plan


@pytest.fixture
def run_compare(tmp_path, monkeypatch):
    """A function that compares the engine that runs `plan`."""
    monkeypatch.setenv("OMP_THREAD_LIMIT", "1")  # ggml's threads spin while they wait for a busy core

    def compare_plan(plan, *argv):
        (tmp_path / "plan.json").write_bytes(msgspec.json.encode(plan.graphs))
        save_file(plan.weights, tmp_path / "weights.safetensors")
        return run_compare_command(tmp_path, *argv, "--", sys.executable, ggml_engine.__file__, tmp_path)

    return compare_plan


def run_compare_command(directory, *argv):
    """Run `compare` in this process, with --out before the program's arguments."""
    output = StringIO()
    with redirect_stdout(output), redirect_stderr(output):
        exit_status = main(["compare", "--out", str(directory / RESULTS_DIRECTORY_NAME), *map(str, argv)])
    return CommandResult(exit_status, output.getvalue(), directory)


def get_wrong_results(completed):
    assert completed.exit_status == 1, completed.output
    return {(result["stage"], result["place"]): result for result in completed.get_results(verdict="wrong")}


@requires_ggml_build
@pytest.mark.parametrize("weight_type", ["f32", "q8_0"])
def test_correct_engine_passes_in_every_stage(plan, run_compare, weight_type):
    for planned in plan.graphs:
        planned.graph = planned.graph.with_weight_type(weight_type)
    completed = run_compare(plan)
    assert completed.exit_status == 0, completed.output
    assert f"{NARROW_MODEL}, {FRAME_COUNT} frames" in completed.output
    assert "200 tensors checked" in completed.output
    for stage in STAGES:
        assert len(completed.get_results(stage=stage, verdict="pass")) > 30
    assert completed.get_results(place="talker.codec_head", stage="talker_step")[0]["id"].endswith(
        weight_type
    )


@requires_ggml_build
def test_prefill_mistake_is_named_and_later_stages_are_unchecked(plan, run_compare):
    norm = "talker.model.layers.1.input_layernorm"
    window = "decoder.pre_transformer.layers.1.self_attn"
    plan.set_attrs("prefill", norm, eps=1e-3)
    plan.set_attrs("vocoder", window, window=0)
    completed = run_compare(plan)
    wrong = get_wrong_results(completed)
    assert list(wrong) == [("prefill", norm), ("vocoder", window)]
    assert "an epsilon of 0.001 in place of 1e-06" in wrong["prefill", norm]["diagnosis"]
    assert "no sliding window" in wrong["vocoder", window]["diagnosis"]
    assert "talker_step was not checked" in completed.output
    assert "code_predictor was not checked" in completed.output


@requires_ggml_build
def test_late_step_mistake_and_wrong_conversion_fail_at_their_layers(plan, run_compare):
    last_step = plan.list_graphs("talker_step")[-1]
    last_step.indices["positions"] = [last_step.indices["positions"][0] + 1]
    activation = "talker.code_predictor.model.layers.1.mlp.act_fn"
    plan.edit_node(
        "code_predictor", f"{activation}.pass7", lambda node: replace(node, inputs=node.inputs[::-1])
    )
    conv = "decoder.decoder.1.block.3.conv1.conv"
    plan.weights[f"{conv}.weight"] = plan.weights[f"{conv}.weight"].copy()
    plan.weights[f"{conv}.weight"][-1] *= 1.01
    wrong = get_wrong_results(run_compare(plan))
    rope = "talker.model.layers.0.self_attn.q_rope"
    assert list(wrong) == [("talker_step", rope), ("code_predictor", activation), ("vocoder", conv)]
    assert f"in step {FRAME_COUNT - 2}" in wrong["talker_step", rope]["message"]
    assert "positions shifted by +1" in wrong["talker_step", rope]["diagnosis"]
    assert "frame 0, pass 7" in wrong["code_predictor", activation]["message"]
    assert not wrong["code_predictor", activation]["diagnosis"]  # no common mistake explains every pass
    assert f"{conv}.weight was converted wrongly" in wrong["vocoder", conv]["message"]


@requires_ggml_build
def test_wrong_sample_and_wrong_vocoder_codes_fail(plan, run_compare):
    predictor = plan.list_graphs("code_predictor")[-1]
    predictor.indices["codes.14"] = [predictor.indices["codes.14"][0] ^ 1]
    wrong = get_wrong_results(run_compare(plan, "--top-k", 1))
    sampling = ("code_predictor", "talker.code_predictor.sampling")
    assert list(wrong) == [sampling, ("vocoder", "decoder.quantizer.rvq_rest.vq.sum.14")]
    assert f"frame {FRAME_COUNT - 1}, codebook 14" in wrong[sampling]["message"]


@requires_ggml_build
def test_stage_that_did_not_run_fails_unless_excluded(plan, run_compare):
    plan.graphs = plan.graphs[:1]
    completed = run_compare(plan)
    assert completed.exit_status == 1
    assert all(f"{stage} was not checked" in completed.output for stage in STAGES[1:])
    completed = run_compare(plan, "--stage", "prefill")
    assert completed.exit_status == 0, completed.output
    assert "vocoder: excluded by --stage" in completed.output


@requires_ggml_build
def test_wrong_prompt_layout_fails_at_prompt(plan, run_compare):
    plan.graphs = plan.graphs[:1]
    codec_ids = list(plan.graphs[0].indices["codec_ids"])
    codec_ids[1], codec_ids[3] = codec_ids[3], codec_ids[1]
    plan.graphs[0].indices["codec_ids"] = codec_ids
    wrong = get_wrong_results(run_compare(plan))
    assert list(wrong) == [("prefill", "talker.prompt")]
    assert "in row 4" in wrong["prefill", "talker.prompt"]["message"]


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--", "true"], "computed no ggml graph"),
        (["--", "sh", "-c", "echo no model >&2; exit 3"], "exit status 3\n  | 'no model'"),
        (["--", "./absent"], "cannot start ./absent"),
        (["--stage", "talker", "--", "true"], "has no stage talker"),
        (["--precision", "f16", "--", "true"], "--precision applies to a dump"),
        (["--top-k", "0", "--", "true"], "at least 1"),
        (["dump", "--", "true"], "not both"),
    ],
)
def test_bad_program_or_option_is_refused(tmp_path, argv, message):
    completed = run_compare_command(tmp_path, *argv)
    assert completed.exit_status == 2
    assert message in completed.output
