"""The latency ceilings, on times that users have reported and on times from healthy engines."""

from types import SimpleNamespace
from unittest.mock import patch

import pytest
from helpers.op_samples import build_node_graph

from ttsconform.fixtures.ops.precision import Contract
from ttsconform.golden.store import goldens_for
from ttsconform.suites.cases.workload import Workload
from ttsconform.suites.checks.latency_check import LatencyLimits
from ttsconform.suites.checks.roofline import DeviceRates
from ttsconform.suites.checks.workload_timing import WorkloadTiming
from ttsconform.suites.execution import latency

RX_7900_XTX = DeviceRates(61e12, 960e9, 15e-6)  # AMD's data sheet: 61 TFLOP/s in f32 and 960 GB/s
(GOLDEN,) = goldens_for("smoke", ["qwen3-tts-0.6b"])
TEMPLATES = {template.stage: template for template in GOLDEN.manifest.templates}
TALKER_STEP = TEMPLATES["talker_step"].graph
PREFILL = TEMPLATES["prefill"].graph
VOCODER = TEMPLATES["vocoder"].build_graph(7)
SMALL_GELU = build_node_graph("gelu", [(1, 64)])
QWEN_14B_BYTES = 8.37 * 2**30


def get_verdict(
    graph,
    warm_ms,
    *,
    cold_ms=None,
    sibling_ms=None,
    repeated_ms=None,
    rates=RX_7900_XTX,
    is_contended=False,
    was_calibrated_under_load=False,
):
    """The verdict on a device that takes these times; when measured again, `repeated_ms` if given."""
    workload = Workload(graph)
    case = SimpleNamespace(workloads=[workload], has_true_widths=True, length_unit="", is_exact=False)

    def build_timing(warm_ms, cold_ms=None):
        return WorkloadTiming(
            workload, [Contract()], (cold_ms or warm_ms) / 1e3, warm_ms / 1e3, warm_ms / 1e3
        )

    def repeat_timing(context, timing):
        if repeated_ms:
            timing.warm_seconds = repeated_ms / 1e3

    def repeat_cold_timing(context, timing, earlier_timings):
        if repeated_ms:
            timing.cold_seconds = repeated_ms / 1e3

    siblings = {"sibling": [build_timing(sibling_ms)]} if sibling_ms else {}
    limits = LatencyLimits(rates, rates, (), siblings, was_calibrated_under_load)
    context = SimpleNamespace(detect_contention=lambda: is_contended)
    with patch.multiple(latency, repeat_timing=repeat_timing, repeat_cold_timing=repeat_cold_timing):
        return latency.confirm_latency(context, case, [build_timing(warm_ms, cold_ms)], limits).verdict


def build_q4_k_matmul(row_count, input_count=5120, output_count=13824):
    graph = build_node_graph("linear", [(row_count, input_count), (output_count, input_count)])
    return graph.with_weight_type("q4_k")


def test_a_vocoder_far_slower_on_the_gpu_than_on_the_cpu():
    assert get_verdict(VOCODER, 2142) == "slow"
    low_rates = DeviceRates(0.1e12, 50e9, 15e-6)
    assert get_verdict(VOCODER, 2142, rates=low_rates) == "pass"
    assert get_verdict(VOCODER, 2142, sibling_ms=305, rates=low_rates) == "slow"


def test_a_talker_step_far_slower_on_cuda_than_on_vulkan():
    assert get_verdict(TALKER_STEP, 52.1, sibling_ms=5.7) == "slow"
    assert get_verdict(TALKER_STEP, 5.7, sibling_ms=52.1) == "pass"


@pytest.mark.parametrize("cold_ms", [704, 7000, 8000])
def test_a_slow_first_prefill_and_graph_capture(cold_ms):
    assert get_verdict(PREFILL, 20, cold_ms=cold_ms) == "slow"
    assert get_verdict(PREFILL, 20, cold_ms=300) == "pass"


def test_a_backend_that_is_slow_only_at_one_row_needs_no_sibling():
    model_fraction = build_q4_k_matmul(1).weight_bytes / QWEN_14B_BYTES
    assert get_verdict(build_q4_k_matmul(1), model_fraction * 1000 / 3.12) == "slow"
    assert get_verdict(build_q4_k_matmul(1), model_fraction * 1000 / 64) == "pass"
    assert get_verdict(build_q4_k_matmul(512), model_fraction * 1000 * 512 / 916) == "pass"


def test_that_fault_is_slow_at_the_size_of_the_one_row_probe():
    graph = build_q4_k_matmul(1, 4096, 7168)
    assert get_verdict(graph, graph.weight_bytes / QWEN_14B_BYTES * 1000 / 3.12) == "slow"


def test_a_time_below_the_minimum_ceiling_is_not_slow():
    assert get_verdict(SMALL_GELU, 1.5) == "pass"
    assert get_verdict(SMALL_GELU, 2.5) == "slow"


def test_a_time_that_does_not_repeat_is_not_slow():
    assert get_verdict(VOCODER, 2142, repeated_ms=10) == "pass"
    assert get_verdict(PREFILL, 20, cold_ms=704, repeated_ms=30) == "pass"


def test_a_busy_machine_makes_only_a_mild_excess_noisy():
    assert get_verdict(SMALL_GELU, 70, is_contended=True) == "noisy"
    assert get_verdict(SMALL_GELU, 700, is_contended=True) == "slow"


def test_no_pass_rests_on_unreliable_rates():
    assert get_verdict(TALKER_STEP, 50, rates=None) == "noisy"
    assert get_verdict(TALKER_STEP, 50, was_calibrated_under_load=True) == "noisy"
    assert get_verdict(TALKER_STEP, 5, was_calibrated_under_load=True) == "pass"
