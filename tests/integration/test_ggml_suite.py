"""The suite on a real ggml build, through the command line."""

import pytest
from helpers.cli_runner import run_cli
from helpers.ggml_fork import (
    FORK_CASE_ID,
    GGML_LIBRARY_DIRECTORY,
    OUT_OF_BOUNDS_FAULT,
    ZERO_TAIL_FAULT,
    build_fork,
    requires_compiler,
    requires_ggml_build,
)

STAGES = ("prefill", "talker_step", "code_predictor", "vocoder")


@requires_ggml_build
def test_cpu_backend_is_correct_in_all_stages(tmp_path):
    argv = ["--ggml-lib", GGML_LIBRARY_DIRECTORY, "--backend", "ggml-cpu", "-k", "narrow and replay"]
    command = run_cli(tmp_path, "run", *argv, OMP_NUM_THREADS="1")
    # Each of these verdicts means that the values were checked and correct.
    assert command.get_verdicts() <= {"pass", "noisy", "slow"}, command.output
    for stage in STAGES:
        results = command.get_results(stage=stage, op=None)
        assert {result["weight_type"] for result in results} == {"f32", "f16", "q8_0"}
        assert all(result["accuracy"]["checked"] for result in results)


@requires_ggml_build
def test_transposed_convolution_on_lavapipe_would_hang(tmp_path):
    case_id = "0.6b/vocoder/conv_transpose1d/decoder.decoder.1.block.1.conv/ladder"
    argv = [
        "--ggml-lib",
        GGML_LIBRARY_DIRECTORY,
        "--backend",
        "ggml-vulkan",
        "--watchdog",
        "2",
        "-k",
        case_id,
    ]
    command = run_cli(tmp_path, "run", *argv)
    if "llvmpipe" not in command.run["backends"][0]["device"]:
        pytest.skip("needs lavapipe as the only Vulkan driver")
    assert command.exit_status == 1, command.output
    assert command.get_verdicts() == {"would-hang"}, command.output


@requires_ggml_build
@requires_compiler
def test_two_builds_get_separate_verdicts(tmp_path):
    fork_directory = build_fork(tmp_path / "fork", ZERO_TAIL_FAULT)
    argv = ["--ggml-lib", f"before={GGML_LIBRARY_DIRECTORY}", "--ggml-lib", f"after={fork_directory}"]
    command = run_cli(
        tmp_path, "run", *argv, "--backend", "ggml-cpu", "-k", FORK_CASE_ID, OMP_NUM_THREADS="1"
    )
    assert command.get_verdicts(backend="ggml-cpu@after") == {"wrong"}, command.output
    assert command.get_verdicts(backend="ggml-cpu@before") in ({"pass"}, {"noisy"})


@requires_ggml_build
@requires_compiler
def test_out_of_bounds_write_is_wrong(tmp_path):
    argv = ["--ggml-lib", build_fork(tmp_path / "fork", OUT_OF_BOUNDS_FAULT), "--backend", "ggml-cpu"]
    command = run_cli(tmp_path, "run", *argv, "--no-timing", "-k", FORK_CASE_ID, OMP_NUM_THREADS="1")
    (result,) = command.get_results()
    assert result["verdict"] == "wrong", command.output
    assert "out of bounds" in result["message"]
    assert command.exit_status == 1


@requires_ggml_build
def test_vulkan_result_shows_contract_probed_at_its_shape(tmp_path):
    argv = ["--ggml-lib", GGML_LIBRARY_DIRECTORY, "--backend", "ggml-vulkan", "--no-timing"]
    selection = "narrow and down_proj and replay/f32 and (talker_step or non-streaming)"
    command = run_cli(tmp_path, "run", *argv, "-k", selection)
    if "llvmpipe" not in command.run["backends"][0]["device"]:
        pytest.skip("needs lavapipe as the only Vulkan driver")
    assert command.get_verdicts() == {"pass"}, command.output
    assert {result["stage"]: result["contract"] for result in command.get_results()} == {
        "talker_step": "f32 operands, f32 sums",  # 1 column
        "prefill": "f16 operands, f32 sums",  # more than 8 columns
    }


@requires_ggml_build
def test_call_variants_find_only_the_batch_fault_of_old_releases(tmp_path):
    argv = ["--ggml-lib", GGML_LIBRARY_DIRECTORY, "--backend", "ggml-cpu", "--no-timing"]
    selection = "col2im or stock- or unfused-snake or cache-view"
    command = run_cli(tmp_path, "run", *argv, "-k", selection, OMP_NUM_THREADS="1")
    verdicts = {
        result["kind"].removeprefix("scenario-"): result["verdict"] for result in command.get_results()
    }
    has_batch_fault = command.run["backends"][0]["version"].startswith("0.")
    assert verdicts.pop("stock-conv1d-batch") == ("wrong" if has_batch_fault else "pass"), command.output
    assert set(verdicts.values()) == {"pass"}, command.output
    assert verdicts.keys() >= {"stock-conv1d", "stock-depthwise", "unfused-snake", "cache-view"}
    assert has_batch_fault or "col2im" in verdicts


def test_directory_without_ggml_is_input_error(tmp_path):
    command = run_cli(tmp_path, "run", "--ggml-lib", tmp_path)
    assert command.exit_status == 2
    assert "no ggml in" in command.output
