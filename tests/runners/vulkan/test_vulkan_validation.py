"""`ttsconform run` on the Vulkan runner, under the validation layers with their synchronization checks."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers.cli_runner import run_cli
from helpers.vulkan_layers import VALIDATION_ENVIRONMENT, has_validation_layers

# The layers retain memory for each call, which the scenarios would report as a leak.
CASE_FILTER = "narrow/ and /f32 and not scenario"


def test_stages_and_ops_produce_no_validation_messages(tmp_path):
    if not hasattr(os, "mkfifo") or not has_validation_layers():
        pytest.skip("needs a Vulkan driver and the validation layers, on Linux or macOS")
    log_path = tmp_path / "log"
    os.mkfifo(log_path)  # each process would truncate a regular file
    settings = {
        "debug_action": "VK_DBG_LAYER_ACTION_LOG_MSG",
        "report_flags": "error,warn,info",
        "log_filename": log_path,
    }
    (tmp_path / "vk_layer_settings.txt").write_text(
        "".join(f"khronos_validation.{name} = {value}\n" for name, value in settings.items())
    )
    argv = ("run", "--backend", "vulkan", "--require", "vulkan", "-k", CASE_FILTER)
    with ThreadPoolExecutor() as executor:
        log_future = executor.submit(log_path.read_text)
        with log_path.open("w"):  # the reader gets no end of file while this writer is open
            command = run_cli(tmp_path, *argv, VK_LAYER_SETTINGS_PATH=str(tmp_path), **VALIDATION_ENVIRONMENT)
    assert command.exit_status == 0, command.output
    passed_stages = {result["stage"] for result in command.get_results(verdict="pass") if not result["op"]}
    assert passed_stages == {"prefill", "talker_step", "code_predictor", "vocoder"}
    log_text = log_future.result()
    assert "SYNCHRONIZATION_VALIDATION" in log_text  # the layers log their enabled checks at startup
    assert "Validation Error" not in log_text, log_text
    assert "Validation Warning" not in log_text, log_text
