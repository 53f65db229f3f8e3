"""No pass without evidence: a stand-in worker misbehaves in each phase of a case."""

import os
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from helpers.op_samples import build_node_graph
from helpers.stand_in_runner import TESTS_DIRECTORY, create_backend

from ttsconform.fixtures.ops.sources import create_given_source
from ttsconform.golden.store import goldens_for
from ttsconform.runners.registry import VULKAN_BACKEND
from ttsconform.suites.api import ConformanceRun, collect_cases
from ttsconform.suites.cases.tiers import TIERS
from ttsconform.suites.cases.workload import Workload
from ttsconform.suites.execution.backend_context import BackendContext
from ttsconform.suites.execution.cpu_load import CpuLoadMonitor
from ttsconform.suites.results.budgets import Budget
from ttsconform.suites.results.run_status import list_run_failures
from ttsconform.suites.results.schema import Run

F16_SUMS = {"operand": "f16", "accumulator": "f16", "output": "f16"}
SMALL_CASE = "narrow/vocoder/gelu/decoder.upsample.0"
LONG_SWEEP = "0.6b/vocoder/conv_transpose1d/decoder.decoder.4.block.1.conv/ladder"


@pytest.fixture(autouse=True)
def expose_helpers_to_workers(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(TESTS_DIRECTORY), prepend=os.pathsep)


@pytest.fixture
def busy_host(monkeypatch):
    monkeypatch.setattr(CpuLoadMonitor, "is_busy_now", lambda self: True)


@cache
def list_smoke_cases():
    return collect_cases(goldens_for("smoke", []), TIERS["smoke"])


def find_case(*id_parts):
    return next(case for case in list_smoke_cases() if all(part in case.id for part in id_parts))


def build_case(op, shapes, sources=None, weight_type="f32", **attrs):
    graph = build_node_graph(op, shapes, **attrs).with_weight_type(weight_type)
    roles = graph.nodes[0].roles
    workload = Workload(graph, {roles[role]: source for role, source in (sources or {}).items()})
    return replace(find_case(SMALL_CASE), op=op, weight_type=weight_type, build_workloads=lambda: [workload])


def start_run(backend, **options):
    return ConformanceRun([backend], TIERS["smoke"], **{"skips_timing": True, **options})


def run_case(backend, case, **options):
    with start_run(backend, **options) as run:
        return run.run_case(backend.name, case)


def test_a_stage_of_zeros_is_wrong_when_its_fault_localization_runs_out_of_memory():
    case = find_case("narrow/talker_step/stage/step/replay/f32")
    assert run_case(create_backend("zeros-then-out-of-memory"), case).verdict == "wrong"


def test_running_out_of_memory_at_a_small_second_length_is_a_failure():
    backend = create_backend("out-of-memory", op="conv_transpose1d", max_length=640)
    result = run_case(backend, find_case(LONG_SWEEP))
    assert result.verdict == "crash"
    assert "out of device memory, at 2 frames" in result.message


def test_running_out_of_memory_in_a_long_prompt_is_a_failure():
    result = run_case(create_backend("out-of-memory", max_length=1000), find_case("long-prompt"))
    assert result.verdict == "crash"
    assert "out of device memory" in result.message


def test_running_out_of_memory_at_a_large_length_is_shown_as_a_skip():
    small, large = (build_case("tanh", [(4, length)]).workloads[0] for length in (1_000_000, 1_000_001))
    case = replace(find_case(LONG_SWEEP), op="tanh", build_workloads=lambda: [small, large])
    backend = create_backend("out-of-memory", op="tanh", max_length=1_000_000)
    with ConformanceRun([backend], replace(TIERS["smoke"], max_point_seconds=60), skips_timing=True) as run:
        result = run.run_case(backend.name, case)
    assert (result.verdict, result.message) == ("too-large", "out of device memory")


def test_a_hang_during_calibration_is_reported_and_counted():
    backend = create_backend("hang", op="scale")
    with start_run(backend, timeout_seconds=1, skips_timing=False) as run:
        passing = run.run_case(backend.name, find_case(SMALL_CASE))
        verdicts = [
            run.run_case(backend.name, build_case("scale", [(2, 8)], factor=2)).verdict for _ in range(2)
        ]
        info = run.describe_backend(backend.name)
    assert verdicts == ["hang", "not-run"]
    failures = list_run_failures(Run(results=[passing], backends=[info], finished=True))
    assert any("hang in scale during calibration" in failure for failure in failures)


def test_an_index_beyond_f16_does_not_excuse_an_embedding_of_zeros():
    ids = create_given_source(np.array([69_000]))
    case = build_case("embedding", [(70_000, 8), (1,)], {"ids": ids}, "f16")
    assert run_case(create_backend("zeros", op="embedding", contract=[F16_SUMS]), case).verdict == "wrong"


def test_a_run_that_returns_early_is_timed_with_the_wait_in_read():
    result = run_case(create_backend("asynchronous", op="gelu"), find_case(SMALL_CASE), skips_timing=False)
    assert result.verdict in ("slow", "noisy")
    assert result.time_ms > result.ceiling_ms


def test_one_submission_over_the_watchdog_is_a_failure():
    backend = create_backend("slow-every-second-call", op="gelu", kind="gpu")
    result = run_case(backend, find_case(SMALL_CASE), watchdog_seconds=0.25)
    assert result.verdict == "would-hang"
    assert "one submission took" in result.message


def test_a_gpu_that_is_slow_at_everything_is_held_to_the_hosts_rates():
    context = BackendContext(create_backend("uniformly-slow", kind="gpu"), [], CpuLoadMonitor(), 60, None)
    try:
        assert context.get_rates().flops_per_second > 4 * context.calibration.flops_per_second
    finally:
        context.supervisor.stop()


def test_a_software_vulkan_device_keeps_its_own_rates():
    context = BackendContext(VULKAN_BACKEND, [], CpuLoadMonitor(), 60, None)
    try:
        if context.start_failure or context.description.kind != "cpu":
            pytest.skip("the default Vulkan device is not a software one")
        assert context.get_rates().bytes_per_second == context.calibration.bytes_per_second
    finally:
        context.supervisor.stop()


def test_a_busy_host_does_not_excuse_a_slow_gpu(busy_host, monkeypatch):
    monkeypatch.setattr("ttsconform.suites.execution.backend_context.MAX_REFERENCE_SLOWDOWN", np.inf)
    case = find_case(SMALL_CASE)
    assert run_case(create_backend("late", op="gelu", kind="gpu"), case, skips_timing=False).verdict == "slow"
    assert run_case(create_backend("late", op="gelu"), case, skips_timing=False).verdict == "noisy"


def test_a_busy_host_does_not_excuse_a_missed_budget(busy_host):
    budgets = [Budget(case="*/gelu/*", ms=5)]
    result = run_case(
        create_backend("late", op="gelu"), find_case(SMALL_CASE), skips_timing=False, budgets=budgets
    )
    assert result.verdict == "slow"


def test_no_timing_reports_no_time_and_no_slowness():
    result = run_case(create_backend("late", op="gelu"), find_case(SMALL_CASE))
    assert (result.verdict, result.time_ms) == ("pass", None)


def test_a_fused_vocoder_that_is_too_loud_is_wrong_under_f16_sums():
    case = find_case("narrow/vocoder/stage/", "replay/f16")
    result = run_case(create_backend("loud-when-fused", contract=[F16_SUMS]), case)
    assert result.verdict == "wrong"
    assert "scaled by 1.100" in result.message


def test_damage_between_the_sampled_elements_is_wrong():
    assert run_case(create_backend("one-element"), find_case(LONG_SWEEP)).verdict == "wrong"


@pytest.mark.parametrize(
    ("behaviour", "verdict"), [("second-call-only", "wrong"), ("nondeterministic", "pass")]
)
def test_each_timed_run_is_checked(behaviour, verdict):
    case = build_case("add", [(2, 8), (2, 8)])
    assert run_case(create_backend(behaviour, op="add"), case).verdict == verdict


def test_a_negative_one_pass_variance_is_wrong():
    case = find_case("/layer_norm/", "/constant/")
    assert run_case(create_backend("one-pass-variance", op="layer_norm"), case).verdict == "wrong"


def test_a_cpu_runner_whose_load_always_raises_crashes():
    backend = create_backend("load-raises")
    with start_run(backend) as run:
        cases = [find_case(SMALL_CASE), find_case(LONG_SWEEP)]
        assert {run.run_case(backend.name, case).verdict for case in cases} == {"crash"}


def test_a_case_is_held_to_the_arithmetic_that_a_probe_finds_at_its_shape():
    backend = create_backend("f16-from-five-rows", op="linear", contract=[{}, {"operand": "f16"}])
    with start_run(backend) as run:
        results = [
            run.run_case(backend.name, build_case("linear", [(rows, 32), (64, 32)])) for rows in (4, 5)
        ]
    assert [(result.verdict, result.contract) for result in results] == [
        ("pass", "f32 operands, f32 sums"),
        ("pass", "f16 operands, f32 sums"),
    ]
