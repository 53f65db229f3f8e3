"""Time the Vulkan runner beside ggml's Vulkan backend and PyTorch CUDA, and print Markdown tables."""

import argparse
import os
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import numpy as np
import vulkan_engines as engines
from vulkan_cases import CASES, COPY_CASE, MATMUL_CASE

from ttsconform.fixtures.ops.graph import Graph
from ttsconform.runners.cores import list_usable_cores

COLUMNS = (
    "work",
    "ours",
    "ggml",
    "speed-up",
    "target",
    "differ by",
    "PyTorch",
    "replay",
    "we reach",
    "share",
)
# The target speed-up over ggml, by the part of the case name before its comma.
TARGET_SPEEDUPS = {
    "transposed convolutions": 10,
    "vocoder": 3,
    "talker step": 2,
    "code predictor": 2,
    "prefill": 1,
}


class EngineWorker:
    """A process that holds one engine, so that a failure affects only one cell of the table."""

    def __init__(self, engine: str) -> None:
        self.engine = engine
        self.has_failed = False
        self._pool = _create_process_pool(1)

    def call_function[T](self, function: Callable[..., T], *arguments: object) -> T | None:
        """Return `function(engine, *arguments)` from the process, or print the error and return None."""
        try:
            return self._pool.submit(function, self.engine, *arguments).result()
        except Exception as error:
            print(f"{self.engine}: {error!r}", file=sys.stderr)
            self.has_failed = True
            if isinstance(error, BrokenExecutor):
                self._pool = _create_process_pool(1)
            return None

    def measure_seconds(self, function: Callable[[str], float]) -> float:
        """Return the time that `function` measures in the process, or NaN if it fails."""
        seconds = self.call_function(function)
        return np.nan if seconds is None else seconds


def _create_process_pool(process_count: int) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(process_count, get_context("spawn"))


def _print_row(cells: Iterable[str]) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def _count_min_traffic_bytes(graph: Graph) -> int:
    """Count the bytes that even a fully fused `graph` must move: each use of a leaf, and the outputs."""
    leaves = graph.leaves
    leaf_uses = [
        name
        for node in graph.nodes
        if node.op not in ("embedding", "kv_write")  # these access only some rows
        for name in node.inputs
        if name in leaves
    ]
    return sum(graph.specs[name].nbytes for name in [*leaf_uses, *graph.outputs])


class TimingTable:
    """The Markdown table for one weight type. Each row is printed as soon as it is measured."""

    def __init__(self, workers_by_column: dict[str, EngineWorker], weight_type: str) -> None:
        self._workers = workers_by_column
        self._peak_rates: dict[str, float] = {}  # bytes per second for COPY_CASE, FLOP/s for MATMUL_CASE
        print(f"\n{weight_type} weights; times in ms, each with its operand/accumulator types:\n")
        _print_row(COLUMNS)
        _print_row(["---"] * len(COLUMNS))

    def add_row(self, case_name: str, graph: Graph) -> None:
        """Time `graph` on every engine, and print its row."""
        load_results = self._load_graph(graph)
        cells = dict.fromkeys(self._workers, "failed") | {"work": case_name}
        seconds = {}
        for column, result in load_results.items():
            seconds[column] = self._workers[column].measure_seconds(engines.measure_run_seconds)
            cells[column] = f"{1000 * seconds[column]:,.2f} {result.contract}"
        if "PyTorch" in load_results:
            seconds["replay"] = self._workers["PyTorch"].measure_seconds(engines.measure_replay_seconds)
            cells["replay"] = f"{1000 * seconds['replay']:,.2f}"
        if "ours" in load_results and "ggml" in load_results:
            speedup = seconds["ggml"] / seconds["ours"]
            vulkan_output = load_results["ours"].output_prefix
            ggml_output = load_results["ggml"].output_prefix
            distance = np.linalg.norm(ggml_output - vulkan_output) / np.linalg.norm(vulkan_output)
            cells["speed-up"] = f"{speedup:.2f}x"
            cells["differ by"] = f"{distance:.0e}"
            if target := TARGET_SPEEDUPS.get(case_name.split(",")[0]):
                cells["target"] = f"{target}x, {'met' if speedup >= target else '**missed**'}"
        if "ours" in load_results:
            cells |= self._build_rate_cells(case_name, graph, seconds)
        _print_row(cells.get(column, "") for column in COLUMNS)

    def _load_graph(self, graph: Graph) -> dict[str, engines.LoadResult]:
        """Load `graph` on all engines in parallel, and return the results of those that succeed."""
        with ThreadPoolExecutor() as executor:
            results = executor.map(
                lambda worker: worker.call_function(engines.load_graph, graph), self._workers.values()
            )
            return {column: result for column, result in zip(self._workers, results, strict=True) if result}

    def _build_rate_cells(self, case_name: str, graph: Graph, seconds: dict[str, float]) -> dict[str, str]:
        """Compare the runner's rate with the peak bandwidth or the peak FLOP/s, whichever it is closer to."""
        work_amounts = {
            COPY_CASE: _count_min_traffic_bytes(graph),
            MATMUL_CASE: sum(graph.compute_work(node).flops for node in graph.nodes),
        }
        if case_name in work_amounts:
            # ggml rounds f32 operands to f16, so its rate is not a valid peak for f32 work.
            best_seconds = min(value for column, value in seconds.items() if column != "ggml")
            self._peak_rates[case_name] = work_amounts[case_name] / best_seconds
        rates = {name: amount / seconds["ours"] for name, amount in work_amounts.items()}
        fractions = {name: rates[name] / peak_rate for name, peak_rate in self._peak_rates.items()}
        limiting_case = max(fractions, key=fractions.__getitem__, default=MATMUL_CASE)
        unit = "GB/s" if limiting_case == COPY_CASE else "GFLOP/s"
        return {
            "we reach": f"{rates[limiting_case] / 1e9:,.0f} {unit}",
            "share": f"{fractions[limiting_case]:.0%}" if fractions else "",
        }


def check_op_accuracy(graphs: Iterable[Graph]) -> bool:
    """Return whether the Vulkan runner computes each distinct op of `graphs` within the suite's tolerance."""
    op_graphs = {
        f"{node.op} {node.attrs} on {[graph.specs[name] for name in node.inputs]}": graph.extract_node(node)
        for graph in graphs
        for node in graph.nodes
    }
    with _create_process_pool(min(len(list_usable_cores()), 12)) as pool:
        error_ratios = list(pool.map(engines.compute_error_ratio, op_graphs.values()))
    failing_labels = [label for label, ratio in zip(op_graphs, error_ratios, strict=True) if ratio > 1]
    passing_count = len(op_graphs) - len(failing_labels)
    print(
        f"\n{passing_count} of our {len(op_graphs)} distinct ops are within tolerance; "
        f"the worst uses {max(error_ratios):.0%} of it."
    )
    for label in failing_labels:
        print(f"- wrong: {label}")
    return not failing_labels


def main() -> None:
    """Print the tables. Exit with 1 if an op is wrong or an engine fails, and 2 if an engine cannot start."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ggml-lib", metavar="DIR", help="a ggml build with its Vulkan backend")
    parser.add_argument("--torch", action="store_true", help="also time PyTorch CUDA")
    parser.add_argument("--weights", nargs="+", choices=["f32", "f16", "bf16"], default=["f16", "f32"])
    parser.add_argument("-k", nargs="+", default=[""], metavar="TEXT", help="only work with this in its name")
    options = parser.parse_args()
    case_names = [name for name in CASES if any(text in name for text in options.k)]
    if not case_names:
        parser.error(f"-k matches none of: {'; '.join(CASES)}")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the accuracy check has one process per core
    workers = {"ours": EngineWorker("ours")}
    if options.ggml_lib:
        workers["ggml"] = EngineWorker(options.ggml_lib)
    if options.torch:
        workers["PyTorch"] = EngineWorker("torch")
    with ThreadPoolExecutor() as executor:
        descriptions = executor.map(
            lambda worker: worker.call_function(engines.describe_engine), workers.values()
        )
        graphs = {name: CASES[name]() for name in case_names}
        for description in descriptions:
            if description is None:
                sys.exit(2)
            print(f"- {description}")
    for weight_type in options.weights:
        table = TimingTable(workers, weight_type)
        for name, graph in graphs.items():
            table.add_row(name, graph.with_weight_type(weight_type))
    is_accurate = check_op_accuracy(
        graph.with_weight_type(weight_type) for weight_type in options.weights for graph in graphs.values()
    )
    if not is_accurate or any(worker.has_failed for worker in workers.values()):
        sys.exit(1)


if __name__ == "__main__":
    main()
