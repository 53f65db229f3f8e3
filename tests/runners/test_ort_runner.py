"""Providers and weight storage of the ONNX Runtime runner."""

import tempfile

import pytest
from helpers.cli_runner import COMMAND, run_cli
from helpers.op_samples import build_node_graph, build_sample_graph

from ttsconform.fixtures.ops.precision import Contract
from ttsconform.fixtures.ops.sources import LazyWeights, materialize_tensor
from ttsconform.runners.ort import create
from ttsconform.runners.ort.runner import OrtRunner
from ttsconform.runners.protocol import Fallback, Unavailable
from ttsconform.suites.cases.workload import Workload
from ttsconform.suites.checks.value_check import check_op_output


def test_node_rejected_by_provider_raises_fallback():
    # This provider is in the CPU package, and supports no node.
    with pytest.raises(Fallback):
        OrtRunner("AzureExecutionProvider").load(build_node_graph("gelu", [(2, 8)]), {})


def test_listed_provider_that_does_not_start_is_unavailable(monkeypatch):
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: ["MIGraphXExecutionProvider"])
    with pytest.raises(Unavailable, match="did not start"), pytest.warns(UserWarning):
        create("migraphx")


def test_weight_files_of_large_graph_exist_until_close(monkeypatch, tmp_path):
    monkeypatch.setattr("ttsconform.runners.ort.program.MAX_IN_MEMORY_WEIGHT_BYTES", 0)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    graph = build_sample_graph("snake", 0)
    workload = Workload(graph)
    program = create("cpu").load(graph, LazyWeights(graph, workload.sources))
    for name, spec in graph.inputs.items():
        program.write(name, materialize_tensor(workload.sources[name], spec))
    program.run(lambda node_index: None)
    assert check_op_output(workload, Contract(), program.read("y")).problem == ""
    assert len(list(tmp_path.glob("*/*"))) == len(graph.weights) > 1
    program.close()
    assert not list(tmp_path.iterdir())


def test_weights_that_exceed_temporary_directory_are_too_large(tmp_path):
    limited_command = ["sh", "-c", 'ulimit -f 8192 && exec "$@"', "sh", *COMMAND]
    argv = ["run", "--backend", "ort-cpu", "-k", "0.6b/talker_step/stage"]
    (result,) = run_cli(tmp_path, *argv, command=limited_command).get_results()
    assert result["verdict"] == "too-large"
    assert "do not fit in the temporary directory" in result["message"]
