"""`repro` on a user's own model: its tensors reach the report only if seeded ones do not fail."""

from dataclasses import replace

import msgspec
import pytest
from helpers.cli_runner import SINGLE_CASE_ID
from helpers.ggml_fork import requires_compiler, requires_ggml_build
from helpers.ggml_programs import build_conditional_fork

from ttsconform.fixtures.ops.oracle import compute_exact_value
from ttsconform.fixtures.ops.sources import load_values
from ttsconform.suites.api import RunConfig, RunOptions
from ttsconform.tools.repro.shrinking import Shrinker
from ttsconform.tools.repro.target import find_case

pytestmark = [requires_ggml_build, requires_compiler]


@pytest.mark.parametrize("needs_recorded_values", [False, True])
def test_recorded_values_stay_only_if_the_fault_needs_them(tmp_path, monkeypatch, needs_recorded_values):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    case = find_case(RunOptions(), SINGLE_CASE_ID)
    case = replace(case, manifest=msgspec.structs.replace(case.manifest, weights="unknown"))
    (workload,) = case.workloads
    (node,) = workload.graph.nodes
    inputs = [load_values(workload.sources[name], workload.graph.specs[name]) for name in node.inputs]
    first_value = compute_exact_value(node, inputs).flat[0]
    condition = '!strcmp(ggml_op_desc(last), "GELU_ERF")'
    if needs_recorded_values:
        condition += f" && __builtin_fabs(y[0] - ({first_value})) < 1e-5"
    fork = build_conditional_fork(tmp_path, condition, "y[0] += 1;")
    options = RunOptions(backend_names=("ggml-cpu",), ggml_libraries=(str(fork),), skips_timing=True)
    with RunConfig(options).start_run() as run:
        failure = Shrinker(run, case, run.run_case("ggml-cpu", case)).find_smallest_failure()
    assert failure.result.verdict == "wrong"
    assert failure.has_model_data == needs_recorded_values
