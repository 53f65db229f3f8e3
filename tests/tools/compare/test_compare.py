"""`ttsconform compare` on the dumps of an engine that is correct, or has one injected fault."""

from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import pytest
from helpers.cli_runner import run_cli_in_process
from helpers.doc_examples import run_example
from helpers.dump_writers import WRITERS, run_stage
from safetensors.numpy import load_file

MODEL_ARGV = ["--model", "qwen3-tts-narrow"]
STREAMING_PREFILL = "prefill.streaming"
NON_STREAMING_PREFILL = "prefill.non-streaming"
VOCODER = "vocoder.chunk"
LAYER_NAMES = [f"talker.model.layers.{index}.mlp.residual" for index in range(2)]
DUMPED_NAMES = ["talker.prompt", *LAYER_NAMES, "talker.model.norm", "talker.codec_head"]
LAYER_1_NODE = "talker.model.layers.1.mlp.down_proj"
FORMAT_1_MAP_PATH = Path(__file__).parents[2] / "formats/map-1.toml"


@pytest.fixture(scope="module")
def export_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("exported")
    assert run_cli_in_process(directory, "record", *MODEL_ARGV, "--export", directory).exit_status == 0
    return directory


@pytest.fixture
def run_compare(tmp_path):
    """A function that writes `tensors` to a new dump, in the subdirectory `stage`, and compares that stage.

    With the `stage` "run", it selects no stage.
    """

    def write_and_compare(tensors, *argv, stage="prefill", file_format="npy", golden_argv=MODEL_ARGV):
        dump_directory = tmp_path / f"dump é {len(list(tmp_path.iterdir()))}"
        (dump_directory / stage).mkdir(parents=True)
        (WRITERS | {"bare_bin": write_bare_bin})[file_format](dump_directory / stage, tensors)
        stage_argv = [] if stage == "run" else ["--stage", stage]
        return run_cli_in_process(tmp_path, "compare", dump_directory, *golden_argv, *stage_argv, *argv)

    return write_and_compare


def write_bare_bin(directory, tensors):
    """Write .bin files that hold only the values, as CrispASR's engine does."""
    for name, values in tensors.items():
        values.tofile(directory / f"{name}.bin")


def select_tensors(tensors, names=DUMPED_NAMES):
    return {name: tensors[name] for name in names}


def list_wrong_nodes(completed):
    return [result["place"] for result in completed.get_results(verdict="wrong")]


def list_verdicts(completed):
    return [result["verdict"] for result in completed.get_results()]


def zero_last_row(values):
    return np.concatenate([values[:-1], 0 * values[-1:]])


@pytest.mark.parametrize(
    "stem", [STREAMING_PREFILL, NON_STREAMING_PREFILL, "talker_step.step", "code_predictor.frame", VOCODER]
)
def test_every_tensor_of_correct_engine_passes(export_directory, run_compare, stem):
    tensors = run_stage(export_directory, stem)
    completed = run_compare(tensors, stage=stem.partition(".")[0], file_format="npz")
    assert completed.exit_status == 0, completed.output
    assert len(completed.get_results(verdict="pass")) == len(tensors)


@pytest.mark.parametrize("file_format", WRITERS)
def test_fault_is_localized_to_its_layer_in_each_format(export_directory, run_compare, file_format):
    tensors = select_tensors(run_stage(export_directory, STREAMING_PREFILL))
    assert run_compare(tensors, file_format=file_format).exit_status == 0
    tensors = select_tensors(run_stage(export_directory, STREAMING_PREFILL, {LAYER_1_NODE: zero_last_row}))
    completed = run_compare(tensors, file_format=file_format)
    assert completed.exit_status == 1, completed.output
    assert list_wrong_nodes(completed) == [LAYER_NAMES[1]]
    assert f"The first tensor to diverge is prefill/{LAYER_NAMES[1]}" in completed.output
    assert "in the last row" in completed.output
    assert f"between {LAYER_NAMES[0]} and here" in completed.output
    assert LAYER_NAMES[1] in (completed.directory / "ttsconform-results/index.html").read_text("utf-8")


def test_only_faulty_op_fails_in_full_dump(export_directory, run_compare):
    node_name = "decoder.decoder.1.block.1.conv"
    tensors = run_stage(export_directory, VOCODER, {node_name: lambda values: values * 1.001})
    completed = run_compare(tensors, stage="vocoder", file_format="npz")
    assert list_wrong_nodes(completed) == [node_name]
    assert "scaled by 1.001" in completed.output
    assert "the fault is in this conv_transpose1d" in completed.output


def test_nan_is_reported_at_first_affected_tensor(export_directory, run_compare):
    tensors = run_stage(export_directory, STREAMING_PREFILL, {LAYER_1_NODE: lambda values: values * np.nan})
    completed = run_compare(select_tensors(tensors))
    assert list_wrong_nodes(completed)[0] == LAYER_NAMES[1]
    assert "NaN" in completed.output


def build_qwentts_dump(prefill, _predictor, vocoder, codes):
    return {
        "talker-input-embed": prefill["talker.prompt"],
        **{f"talker-hidden-prefill-l{index}": prefill[name] for index, name in enumerate(LAYER_NAMES)},
        "talker-hidden-prefill-final": prefill["talker.model.norm"],
        "talker-logits-prefill": prefill["talker.codec_head"][0],
        "codes-full": codes,
        "output-audio": vocoder["decoder.audio"][0],
    }


def build_reference_script_dump(prefill, _predictor, vocoder, codes):
    return {
        "det_role_embed": prefill["talker.prompt.role"][None],
        "det_prefill_embedding": prefill["talker.prompt"][None],
        "det_hidden_states": np.concatenate([prefill["talker.last_hidden"], prefill["talker.prompt"]]),
        "det_first_frame_logits": prefill["talker.codec_head"],
        "det_speech_codes": codes.astype(np.int64),
        "det_decoded_audio": vocoder["decoder.audio"][0],
    }


def build_trace_dump(prefill, predictor, _vocoder, codes):
    logits = [values[0] for name, values in predictor.items() if "lm_head" in name]
    return {
        "prefill_embd": prefill["talker.prompt"],
        "frame000_talker_hidden": prefill["talker.last_hidden"][0],
        "frame000_cb0_logits_raw": prefill["talker.codec_head"][0],
        "frame000_codepred_input_hidden": prefill["talker.last_hidden"][0],
        "frame000_codec_tokens_cb0_15": codes[0],
        **{f"frame000_codepred_logits_step{index:02}": values for index, values in enumerate(logits)},
    }


def build_crispasr_dump(prefill, predictor, vocoder, codes):
    logits = [values[None] for name, values in predictor.items() if "lm_head" in name]
    signal_names = {
        "codec_rvq_out": "decoder.quantizer",
        "codec_pre_conv_out": "decoder.pre_conv.conv",
        "codec_xfmr_out": "decoder.pre_transformer.to_signal",
        "codec_up0_out": "decoder.upsample.0.1.residual",
        "codec_up1_out": "decoder.upsample.1.1.residual",
        "codec_in_conv_out": "decoder.decoder.0.conv",
        "codec_blk0_out": "decoder.decoder.1.block.4.residual",
    }
    return {
        "talker_inputs_embeds": prefill["talker.prompt"][None],
        **{f"talker_layer_{index}_out": prefill[name][None] for index, name in enumerate(LAYER_NAMES)},
        "talker_output_norm": prefill["talker.model.norm"][None],
        "talker_logits": np.tile(prefill["talker.codec_head"], (1, 10, 1)),
        "cp_step0_input_embed": predictor["talker.code_predictor.prompt.pass0"][None],
        "generated_codes": codes,
        **{f"cp_step{index}_logits": values for index, values in enumerate(logits)},
        "codec_input_codes": codes.astype(np.float32),
        **{dump_name: vocoder[golden_name].T for dump_name, golden_name in signal_names.items()},
        "codec_pcm": vocoder["decoder.audio"][0],
    }


def build_crispasr_engine_dump(prefill, predictor, _vocoder, codes):
    logits = [values for name, values in predictor.items() if "lm_head" in name]
    return {
        "icl_prefill": prefill["talker.prompt"],
        "talker_prefill_logits": prefill["talker.codec_head"],
        "cp_f000_step00_embed": predictor["talker.code_predictor.prompt.pass0"],
        "generated_codes_s00": codes,
        **{f"cp_f000_step{index:02}_logits": values for index, values in enumerate(logits)},
    }


@pytest.mark.parametrize(
    ("map_name", "build_dump", "file_format", "expected_wrong_node"),
    [
        ("qwentts.cpp", build_qwentts_dump, "bin_with_header", LAYER_NAMES[1]),
        ("qwen3-tts.cpp-reference", build_reference_script_dump, "bin_with_metadata", "talker.last_hidden"),
        ("qwen3-tts.cpp", build_trace_dump, "bin_with_manifest", "talker.last_hidden"),
        ("crispasr", build_crispasr_dump, "gguf", LAYER_NAMES[1]),
        ("crispasr-dump", build_crispasr_engine_dump, "bare_bin", "talker.codec_head"),
    ],
)
def test_shipped_map_is_selected_and_uses_dumped_codes(
    export_directory, run_compare, map_name, build_dump, file_format, expected_wrong_node
):
    codes = np.random.default_rng(0).integers(32, size=(5, 16), dtype=np.int32)

    def compare_engine(faults, *argv):
        prefill = run_stage(export_directory, STREAMING_PREFILL, faults)
        code_inputs = {f"codes.{group}": codes[:, group] for group in range(16)}
        predictor_inputs = {name: ids[:1] for name, ids in code_inputs.items()}
        predictor_inputs["talker_hidden"] = prefill["talker.last_hidden"]
        predictor = run_stage(export_directory, "code_predictor.frame", inputs=predictor_inputs)
        vocoder_inputs = code_inputs | {"positions": np.arange(5, dtype=np.int32)}
        vocoder = run_stage(export_directory, VOCODER, inputs=vocoder_inputs)
        dump = build_dump(prefill, predictor, vocoder, codes) | {"unmapped": np.ones(3, np.float32)}
        return run_compare(dump, *argv, stage="run", file_format=file_format)

    completed = compare_engine({})
    assert completed.exit_status == 1
    assert "talker_step was not checked" in completed.output
    stage_argv = [f"--stage={result['stage']}" for result in completed.get_results()]
    completed = compare_engine({}, *stage_argv)
    assert completed.exit_status == 0, completed.output
    assert completed.get_verdicts() == {"pass"}, completed.output
    assert f"Map: {map_name}\n" in completed.output
    assert len({result["stage"] for result in completed.get_results()}) > 1
    assert list_wrong_nodes(compare_engine({LAYER_1_NODE: zero_last_row})) == [expected_wrong_node]


@pytest.mark.parametrize("names", [DUMPED_NAMES, ["talker.codec_head"]], ids=["rows", "logits only"])
@pytest.mark.parametrize(
    ("actual_mode", "expected_mode"), [("streaming", "non-streaming"), ("non-streaming", "streaming")]
)
def test_wrong_prefill_mode_is_reported(export_directory, run_compare, names, actual_mode, expected_mode):
    tensors = select_tensors(run_stage(export_directory, f"prefill.{actual_mode}"), names)
    completed = run_compare(tensors, "--prefill", expected_mode)
    assert completed.exit_status == 1
    diagnosis = completed.get_results(verdict="wrong")[0]["diagnosis"]
    assert diagnosis == f"the dump was made in {actual_mode} mode, not {expected_mode}"
    for argv in ([], ["--prefill", actual_mode]):
        completed = run_compare(tensors, *argv)
        assert completed.exit_status == 0
        assert f"the dump was made in {actual_mode} mode" in completed.output


def test_undetectable_prefill_mode_is_not_reported(export_directory, run_compare):
    tensors = run_stage(export_directory, NON_STREAMING_PREFILL)
    role_tensors = select_tensors(tensors, ["talker.prompt.role"])
    audio_tensors = select_tensors(run_stage(export_directory, VOCODER), ["decoder.audio"])
    assert "fits both modes" in run_compare(role_tensors).output
    for completed in (
        run_compare(role_tensors, "--prefill", "streaming"),
        run_compare(select_tensors(tensors), "--prefill", "streaming", "--given", "talker.prompt"),
        run_compare(audio_tensors, "--prefill", "streaming", stage="vocoder"),
    ):
        assert completed.exit_status == 1
        assert "--prefill streaming could not be checked" in completed.output
    tensors = run_stage(export_directory, NON_STREAMING_PREFILL, {LAYER_1_NODE: zero_last_row})
    assert run_compare(select_tensors(tensors, DUMPED_NAMES[-1:]), "--prefill", "streaming").exit_status == 1


def test_given_prompt_is_used_as_input(export_directory, run_compare):
    prompt = np.random.default_rng(0).normal(size=(13, 64)).astype(np.float32)
    overrides = {"talker.prompt": lambda _: prompt}
    inputs = {"positions": np.arange(13, dtype=np.int32)}
    tensors = select_tensors(run_stage(export_directory, STREAMING_PREFILL, overrides, inputs))
    assert run_compare(tensors).exit_status == 1
    assert run_compare(tensors, "--given", "talker.prompt").exit_status == 0
    overrides[LAYER_1_NODE] = zero_last_row
    tensors = select_tensors(run_stage(export_directory, STREAMING_PREFILL, overrides, inputs))
    assert list_wrong_nodes(run_compare(tensors, "--given", "talker.prompt")) == [LAYER_NAMES[1]]


def test_golden_is_recorded_from_user_ids_and_codes(run_compare, tmp_path):
    codes = np.arange(48, dtype=np.float32).reshape(3, 16) % 32
    np.savez(tmp_path / "own.npz", text=[9707, 1879], codes=codes)
    golden_directory = tmp_path / "golden"
    export_directory = tmp_path / "exported"
    argv = ["--inputs", tmp_path / "own.npz", "--out", golden_directory, "--export", export_directory]
    completed = run_cli_in_process(tmp_path, "record", *MODEL_ARGV, *argv)
    assert completed.exit_status == 0, completed.output
    assert load_file(export_directory / f"{VOCODER}.inputs.safetensors")["codes.1"].tolist() == [1, 17, 1]
    for stem, names in ((NON_STREAMING_PREFILL, DUMPED_NAMES), (VOCODER, ["decoder.audio"])):
        tensors = select_tensors(run_stage(export_directory, stem), names)
        stage = stem.partition(".")[0]
        assert run_compare(tensors, stage=stage, golden_argv=["--golden", golden_directory]).exit_status == 0
        assert run_compare(tensors, stage=stage).exit_status == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"txet": [1]}', "unknown field `txet`"),
        ('{"text": [1.5]}', "a list of ids"),
        ("{}", "holds neither"),
        ('{"codes": [[1, 2]]}', "16"),
        ("text: 1", "cannot read"),
    ],
)
def test_invalid_record_inputs_are_reported(tmp_path, text, message):
    (tmp_path / "own.json").write_text(text, "utf-8-sig")
    argv = ["--inputs", tmp_path / "own.json", "--out", tmp_path / "golden"]
    completed = run_cli_in_process(tmp_path, "record", *MODEL_ARGV, *argv)
    assert completed.exit_status == 2
    assert message in completed.output


def test_documentation_example(tmp_path):
    assert run_example(tmp_path, "compare.md", "Dumps").exit_status == 1


def round_to_bf16(values):
    return values.astype(ml_dtypes.bfloat16).astype(np.float32)


def round_to_f16(values):
    return values.astype(np.float16).astype(np.float32)


def round_to_q8_0(weight):
    if weight.ndim != 2 or weight.shape[1] % 32:
        return weight
    quantization_type = gguf.GGMLQuantizationType.Q8_0
    return gguf.dequantize(gguf.quantize(weight, quantization_type), quantization_type)


@pytest.mark.parametrize(
    ("argv", "rounding"),
    [
        (
            ["--precision", "bf16", "--weights", "bf16"],
            {"round_weight": round_to_bf16, "round_output": round_to_bf16},
        ),
        (["--precision", "tf32"], {"round_output": round_to_f16}),
        (["--precision", "ggml-cpu", "--weights", "q8_0"], {"round_weight": round_to_q8_0}),
    ],
    ids=["bf16", "tf32", "q8_0"],
)
def test_declared_precision_allows_rounding_but_no_fault(export_directory, run_compare, argv, rounding):
    tensors = select_tensors(run_stage(export_directory, STREAMING_PREFILL, **rounding))
    assert run_compare(tensors).exit_status == 1
    completed = run_compare(tensors, *argv)
    assert completed.exit_status == 0, completed.output
    faults = {"talker.model.norm": zero_last_row}
    tensors = select_tensors(run_stage(export_directory, STREAMING_PREFILL, faults, **rounding))
    assert list_wrong_nodes(run_compare(tensors, *argv))[0] == "talker.model.norm"


@pytest.mark.parametrize(("dtype", "file_format"), [(np.float16, "npy"), (ml_dtypes.bfloat16, "safetensors")])
def test_16_bit_storage_widens_bound(export_directory, run_compare, dtype, file_format):
    tensors = select_tensors(run_stage(export_directory, STREAMING_PREFILL))
    tensors = {name: values.astype(dtype) for name, values in tensors.items()}
    completed = run_compare(tensors, file_format=file_format)
    assert completed.exit_status == 0, completed.output
    assert "f16: at most" in completed.output


@pytest.mark.parametrize(
    ("rearrange_values", "description"),
    [
        (lambda x: x[None, None], "read without its batch axes of one"),
        (lambda x: x.T, "read transposed"),
        (lambda x: x.T[None], "read without its batch axes of one and transposed"),
        (lambda x: x.T.ravel(), "read as flat columns"),
        (lambda x: x.reshape(len(x), 4, -1).swapaxes(0, 1), "read as [heads, rows, width]"),
    ],
)
def test_other_layout_is_detected_and_reported(export_directory, run_compare, rearrange_values, description):
    prompt = run_stage(export_directory, STREAMING_PREFILL)["talker.prompt"]
    completed = run_compare({"talker.prompt": rearrange_values(prompt)})
    assert completed.exit_status == 0
    assert description in completed.output


@pytest.mark.parametrize(("suffix", "is_ambiguous"), [("", True), (".T", False)])
def test_transposed_square_is_ambiguous_unless_declared(
    export_directory, run_compare, tmp_path, suffix, is_ambiguous
):
    node_name = "decoder.upsample.0.0.conv"
    codes = {f"codes.{group}": np.arange(16, dtype=np.int32) + group for group in range(16)}
    square = run_stage(export_directory, VOCODER, inputs=codes | {"positions": codes["codes.0"]})[node_name]
    assert square.shape == (32, 32)
    tensors = {"codes": np.stack(list(codes.values()), axis=1), "up": square.T}
    (tmp_path / "map.toml").write_text(f'[vocoder]\ncodes = "codes"\n"{node_name}" = "up{suffix}"')
    completed = run_compare(tensors, "--map", tmp_path / "map.toml", stage="vocoder")
    assert completed.exit_status == (1 if is_ambiguous else 0), completed.output
    assert ("is ambiguous" in completed.output) == is_ambiguous


def test_wrong_shape_fails_and_reports_both_shapes(export_directory, run_compare):
    prompt = run_stage(export_directory, STREAMING_PREFILL)["talker.prompt"]
    completed = run_compare({"talker.prompt": prompt[:, :-1]})
    assert completed.exit_status == 1
    assert "has shape [10, 63], expected [10, 64]" in completed.output


def test_unknown_name_is_reported_as_not_run(export_directory, run_compare):
    tensors = run_stage(export_directory, STREAMING_PREFILL)
    completed = run_compare(
        {"talker.prompt": tensors["talker.prompt"], "talker.model.nrom": tensors["talker.model.norm"]}
    )
    message = "talker.model.nrom is not mapped to a tensor of the golden; did you mean talker.model.norm?"
    assert message in completed.output
    assert list_verdicts(completed) == ["pass", "not-run"]
    assert completed.exit_status == 1


def test_selected_stage_without_tensors_fails(export_directory, run_compare):
    tensors = select_tensors(run_stage(export_directory, STREAMING_PREFILL))
    completed = run_compare(tensors, "--stage", "talker_step")
    assert completed.exit_status == 1
    assert "talker_step was not checked" in completed.output


def test_logic_fault_between_dumped_tensors_is_not_blamed_on_precision(export_directory, run_compare):
    faults = {"talker.model.layers.1.mlp.act_fn": lambda values: values * np.float32(1.001)}
    completed = run_compare(select_tensors(run_stage(export_directory, STREAMING_PREFILL, faults)))
    assert list_wrong_nodes(completed) == [LAYER_NAMES[1]]
    assert "as if computed" not in completed.output


@pytest.mark.parametrize(("tensors", "message"), [({"x": np.ones(3)}, "None of its 1"), ({}, "holds no npy")])
def test_dump_without_matching_tensor_fails(run_compare, tensors, message):
    completed = run_compare(tensors)
    assert completed.exit_status == 1
    assert message in completed.output


def test_name_shared_by_two_stages_requires_stage(export_directory, run_compare):
    tensors = select_tensors(run_stage(export_directory, STREAMING_PREFILL), LAYER_NAMES)
    completed = run_compare(tensors, stage="run")
    assert completed.exit_status == 2
    assert "prefill and talker_step both have it" in completed.output
    assert run_compare(tensors, "--stage", "prefill", stage="run").exit_status == 0


def test_error_replaces_earlier_passing_results(export_directory, run_compare, tmp_path):
    assert run_compare(select_tensors(run_stage(export_directory, STREAMING_PREFILL))).run["finished"]
    assert not run_cli_in_process(tmp_path, "compare", tmp_path / "absent", *MODEL_ARGV).run["finished"]


def test_list_prints_every_tensor_name(export_directory, tmp_path):
    completed = run_cli_in_process(tmp_path, "compare", "--list", *MODEL_ARGV, "--stage", "vocoder")
    input_names = load_file(export_directory / f"{VOCODER}.inputs.safetensors")
    expected_names = [f"vocoder/{name}" for name in (*input_names, *run_stage(export_directory, VOCODER))]
    assert sorted(line.split()[0] for line in completed.output.splitlines()) == sorted(expected_names)


@pytest.fixture
def run_compare_with_map(export_directory, run_compare, tmp_path):
    """A function that compares a dump through the stored format-1 map, after `edit_text` has changed it."""
    tensors = run_stage(export_directory, STREAMING_PREFILL)
    dump = {"embd": tensors["talker.prompt"].T, "logits": np.tile(tensors["talker.codec_head"], (3, 1))}
    dump |= {f"l_out-{index:02}": tensors[name] for index, name in enumerate(LAYER_NAMES)}

    def edit_map_and_compare(edit_text):
        map_path = tmp_path / "my map.toml"
        map_path.write_bytes(edit_text(FORMAT_1_MAP_PATH.read_text("utf-8")).encode())
        return run_compare(dump, "--map", map_path)

    return edit_map_and_compare


@pytest.mark.parametrize(
    "edit_text",
    [str, lambda text: text.replace("\n", "\r\n"), lambda text: "\ufeff" + text, str.upper, str.title],
    ids=["as stored", "CRLF", "BOM", "upper case", "title case"],
)
def test_format_1_map_is_read_in_each_text_variant(run_compare_with_map, edit_text):
    completed = run_compare_with_map(edit_text)
    assert completed.exit_status == 0, completed.output
    assert list_verdicts(completed) == ["pass"] * 4


@pytest.mark.parametrize(
    ("old_text", "new_text", "exit_status", "message"),
    [
        ("[prefill]", "[prefil]", 2, "has [prefil], and the golden has only prefill"),
        ("[prefill]", "", 2, "must be in a stage's table"),
        ("talker.prompt", "talker.promt", 2, "did you mean talker.prompt?"),
        ('"talker.prompt"', "talker.prompt", 2, "with both in quotes"),
        ("l_out-{n}", "l_out", 2, "{n} on both sides or neither"),
        ("l_out-{n}", "lout-{n}", 1, "the map names lout-{n}, which the dump lacks; did you mean l_out-0"),
        ("[-1]", "[3]", 2, "takes row 3 of prefill/logits, which has 3"),
        (" = ", ": ", 2, "is not TOML"),
    ],
)
def test_invalid_map_is_reported(run_compare_with_map, old_text, new_text, exit_status, message):
    completed = run_compare_with_map(lambda text: text.replace(old_text, new_text))
    assert completed.exit_status == exit_status
    assert message in completed.output
