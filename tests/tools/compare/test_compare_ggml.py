"""`compare` raises no false alarm on the output of a real engine whose precision is declared."""

import pytest
from helpers.cli_runner import run_cli_in_process
from helpers.dump_writers import write_npz
from helpers.ggml_fork import GGML_LIBRARY_DIRECTORY, requires_ggml_build
from helpers.golden_support import (
    NARROW_DIRECTORY,
    NARROW_MODEL,
    find_stage_recording,
    get_sources,
    read_inputs,
)
from msgspec.structs import replace

from ttsconform.fixtures.ops.sources import LazyWeights
from ttsconform.golden.store import open_golden
from ttsconform.runners.ggml import create


@requires_ggml_build
@pytest.mark.parametrize("weight_type", ["f32", "f16", "q8_0"])
def test_ggml_dump_passes_with_declared_precision(tmp_path, monkeypatch, weight_type):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # ggml's threads spin while they wait for a busy core
    golden = open_golden(NARROW_DIRECTORY)
    runner = create(GGML_LIBRARY_DIRECTORY, "cpu")
    for stage in ("prefill", "vocoder"):
        recording = find_stage_recording(golden, stage)
        graph = recording.graph.with_weight_type(weight_type)
        residual_names = [node.output for node in graph.nodes if node.output.endswith(".residual")]
        graph = replace(graph, outputs=(*residual_names, graph.outputs[0]))
        program = runner.load(graph, LazyWeights(graph, get_sources(golden, recording)))
        for name, values in read_inputs(golden, recording).items():
            program.write(name, values)
        program.run(lambda _: None)
        stage_directory = tmp_path / "dump" / stage
        stage_directory.mkdir(parents=True)
        write_npz(stage_directory, {name: program.read(name) for name in graph.outputs})
        program.close()
    argv = ["compare", tmp_path / "dump", "--model", NARROW_MODEL, "--stage=prefill", "--stage=vocoder"]
    completed = run_cli_in_process(tmp_path, *argv, "--precision", "ggml-cpu", "--weights", weight_type)
    assert completed.exit_status == 0, completed.output
    assert completed.get_verdicts() == {"pass"}, completed.output
    if weight_type != "f32":
        assert run_cli_in_process(tmp_path, *argv).exit_status == 1
