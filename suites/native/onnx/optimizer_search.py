"""Finds the optimizer pass behind a whole graph that fails while its nodes pass."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import cache

from ttsconform.fixtures.native.onnx.payload import (
    OPTIMIZED_NODES_OUTPUT,
    OPTIMIZERS_OUTPUT,
    Optimization,
    decode_report,
)
from ttsconform.fixtures.ops.encoding import Array
from ttsconform.runners.isolation.process import WorkerFailure
from ttsconform.suites.native.onnx.engine import DEFAULT_SETTINGS, UNOPTIMIZED, SessionSettings
from ttsconform.suites.native.onnx.graph_check import GraphChecker

MAX_LISTED_NAME_COUNT = 12
LOWER_LEVELS: tuple[Optimization, ...] = ("extended", "basic", "none")


def format_names(names: Sequence[str]) -> str:
    """Join the first of `names`, and count the rest."""
    omitted_count = len(names) - MAX_LISTED_NAME_COUNT
    return ", ".join(names[:MAX_LISTED_NAME_COUNT]) + (
        f" and {omitted_count:,} more" if omitted_count > 0 else ""
    )


def find_failing_optimizer(checker: GraphChecker) -> str:
    """Describe the pass, or else the optimization level, without which the whole graph passes."""

    @cache
    def is_correct(settings: SessionSettings) -> bool:
        try:
            return not checker.check_outputs(checker.run_model(settings), settings).problem
        except WorkerFailure:
            return False

    report = _read_report(checker, UNOPTIMIZED, OPTIMIZERS_OUTPUT)
    names = () if report is None else tuple(decode_report(report))
    if report is not None and not names:
        return "every node passes alone, and this engine has no switch for its optimizers"
    if not is_correct(UNOPTIMIZED):
        return "every node passes alone, and the whole graph fails without optimizers too"
    if not is_correct(SessionSettings("default", names)):
        level = next(level for level in LOWER_LEVELS if is_correct(SessionSettings(level)))
        return f"every node passes alone, and the whole graph passes up to the optimization level {level!r}"
    # Each bisection finds the last pass of the shortest prefix that must be disabled.
    failing_names: tuple[str, ...] = ()
    while not is_correct(SessionSettings("default", failing_names)):
        index = bisect_left(
            range(len(names)),
            True,
            key=lambda last: is_correct(SessionSettings("default", names[: last + 1] + failing_names)),
        )
        failing_names = (names[index], *failing_names)
        names = names[:index]
    if not failing_names:
        return "every node passes alone, and the whole graph passed when it ran again"
    description = (
        f"every node passes alone, and the fault is in the optimizer {' and '.join(failing_names)}: "
        f"the whole graph passes with disabled_optimizers={list(failing_names)}"
    )
    touched_names = _list_touched_nodes(checker, SessionSettings("default", failing_names))
    return f"{description}. It rewrites {format_names(touched_names)}" if touched_names else description


def _read_report(checker: GraphChecker, settings: SessionSettings, report_name: str) -> Array | None:
    """Load the model without running it, and return the output `report_name`; None if it does not load."""
    model = checker.model
    workload = checker.engine.build_workload(
        model.proto, model.data_directory, [checker.feed], [report_name], checker.sweep.nodes, settings
    )
    try:
        return checker.engine.run_workload(workload).outputs[report_name]
    except WorkerFailure:
        return None


def _list_touched_nodes(checker: GraphChecker, correct_settings: SessionSettings) -> list[str]:
    """Return the model's nodes that the optimized graph has in another form without `correct_settings`."""
    reports = [
        _read_report(checker, each, OPTIMIZED_NODES_OUTPUT) for each in (correct_settings, DEFAULT_SETTINGS)
    ]
    descriptions = [decode_report(report) for report in reports if report is not None]
    if len(descriptions) < len(reports):
        return []
    correct, failing = descriptions
    return [node.name for node in checker.model.nodes if correct.get(node.name) != failing.get(node.name)]
