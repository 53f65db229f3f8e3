"""Faults that return correct values too slowly."""

from ttsconform.fixtures.ops.resizing import get_input_length
from ttsconform.suites.cases.workload import estimate_work
from ttsconform.suites.checks.roofline import compute_roofline_ceiling
from ttsconform.tools.scorecard.variant import KernelCall, create_timing_fault


def _compute_memory_seconds(call: KernelCall) -> float:
    (node,) = call.graph.nodes
    return call.graph.compute_work(node).nbytes / call.rates.bytes_per_second


FAULTS = (
    create_timing_fault(
        "twice-the-ceiling",
        "layer_norm",
        "it takes twice its ceiling",
        lambda call: 2 * compute_roofline_ceiling(call.graph, call.rates, has_true_widths=True).seconds,
    ),
    create_timing_fault(
        "slow-one-row",
        "linear",
        "one row reads its weights at a twentieth of the device's bandwidth",
        lambda call: 20 * _compute_memory_seconds(call),
        node_filter=lambda graph, node: graph.specs[node.output].shape[0] == 1,
    ),
    create_timing_fault(
        "naive-convolution",
        "conv1d",
        "it runs at a hundredth of the matmul rate",
        lambda call: 100 * estimate_work(call.graph) / call.rates.flops_per_second,
    ),
    create_timing_fault(
        "tunes-each-shape",
        "snake",
        "each new shape costs 1 s",
        lambda call: 1.0 if call.is_new_shape else 0.0,
    ),
    create_timing_fault(
        "quadratic-cache",
        "kv_write",
        "its time grows with the square of the cache's length",
        lambda call: 0.2 * (get_input_length(call.graph) / 2048) ** 2,
    ),
    create_timing_fault(
        "scans-its-input",
        "conv_transpose1d",
        "it scans the whole input for each output, on a device with a watchdog",
        lambda call: estimate_work(call.graph) * get_input_length(call.graph) / 2e11,
        expected_verdict="would-hang",
        watchdog_seconds=0.5,
    ),
)
