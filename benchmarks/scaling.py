"""Measures the suite's own cost at ten times the length, and the load time of a 20,000-result dashboard."""

import tempfile
import time
import timeit
from functools import partial
from pathlib import Path

from commands import ROOT, replicate_results
from playwright.sync_api import sync_playwright

from ttsconform.fixtures.ops.graph import Graph
from ttsconform.fixtures.ops.precision import Contract
from ttsconform.fixtures.ops.sources import load_values
from ttsconform.golden.store import goldens_for
from ttsconform.suites.cases.output_sampling import choose_output_sample
from ttsconform.suites.cases.workload import Workload
from ttsconform.suites.checks.tolerance import compare_values
from ttsconform.suites.results.reader import read_run
from ttsconform.tools.report import write_report
from ttsconform.tools.report.screenshot import launch_chromium

# The stage, the op and the shorter length.
SWEEPS = (("vocoder", "conv1d", 30), ("vocoder", "snake", 30), ("prefill", "attention", 400))
RESULT_COUNT = 20_000


def check_sweep_point(graph: Graph) -> None:
    """Do the suite's own work for a single-node `graph`: the inputs, the oracle and the comparison."""
    (node,) = graph.nodes
    sources = Workload(graph).sources
    inputs = [load_values(sources[name], graph.specs[name]) for name in node.inputs]
    expected = choose_output_sample(graph, node).evaluate_node(node, inputs, Contract())
    compare_values(expected.value, expected)


def measure_check_seconds(graph: Graph) -> float:
    """Return the best of three timings of `check_sweep_point`."""
    return min(timeit.repeat(partial(check_sweep_point, graph), number=1, repeat=3))


def benchmark_sweep_points() -> None:
    """Print the check time of each op in `SWEEPS`, and its growth at ten times the length."""
    (golden,) = goldens_for("smoke", ["qwen3-tts-0.6b"])
    for stage, op, length in SWEEPS:
        template = next(template for template in golden.manifest.templates if template.stage == stage)
        node = max((node for node in template.graph.nodes if node.op == op), key=template.graph.compute_work)
        short_seconds = measure_check_seconds(template.build_graph(length).extract_node(node))
        long_seconds = measure_check_seconds(template.build_graph(10 * length).extract_node(node))
        print(
            f"{op}, {length} to {10 * length} {template.unit}: "
            f"{short_seconds * 1e3:.0f} ms, then {long_seconds / short_seconds:.1f}x"
        )


def benchmark_dashboard() -> None:
    """Print the time that a dashboard of `RESULT_COUNT` results takes to open with a filter."""
    run = replicate_results(read_run(ROOT / "docs/results/ggml-0.3.16.json"), RESULT_COUNT)
    with tempfile.TemporaryDirectory() as output_directory, sync_playwright() as playwright:
        write_report([run], Path(output_directory))
        page = launch_chromium(playwright).new_page()
        start_time = time.perf_counter()
        page.goto(f"{Path(output_directory, 'index.html').as_uri()}#q=conv")
        page.wait_for_selector("body[data-ready]")
        elapsed_seconds = time.perf_counter() - start_time
        print(f"A page of {RESULT_COUNT:,} results opens, filtered, in {elapsed_seconds:.2f} s")


if __name__ == "__main__":
    benchmark_sweep_points()
    benchmark_dashboard()
