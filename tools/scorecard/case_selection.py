"""Selects the cases that can change a variant's score, so that the scorecard need not run them all."""

from collections.abc import Iterator, Sequence

from ttsconform.suites.cases.case_types import Case
from ttsconform.suites.cases.workload import estimate_work
from ttsconform.suites.execution.scenario_session import ScenarioCase
from ttsconform.tools.scorecard.peer_rules import PEER_RULES
from ttsconform.tools.scorecard.score import Score
from ttsconform.tools.scorecard.variant import EngineVariant

MAX_CONTENDED_RESULT_COUNT = 3


def list_affected_cases(variant: EngineVariant, cases: Sequence[Case]) -> list[Case]:
    """List the cases that contain a node that `variant` modifies, cheapest first.

    In all other cases the variant equals the plain engine, which is scored separately.
    """
    affected_cases = [case for case in cases if not case.mode and _has_modified_node(variant, case)]
    return sorted(affected_cases, key=_get_cost_key)


def generate_cases_to_run(score: Score, cases: Sequence[Case]) -> Iterator[Case]:
    """Yield the cases to run. The caller must add each result to `score` before it takes the next case."""
    variant = score.variant
    if variant.is_generated:  # building the stages' workloads would take longer than the run
        cases = [case for case in cases if case.op]
    affected_cases = list_affected_cases(variant, cases)
    if not variant.is_fault:
        yield from affected_cases
        return
    if variant.is_generated:
        yield from (case for case in affected_cases if case.op in score.undetected_ops)
        yield from _list_control_cases(variant, cases)
        return
    for case in affected_cases:
        if _is_machine_too_busy(score):
            break
        has_op_cases = affected_cases[0].op is not None
        if not score.detecting_result or _is_informative_after_detection(score, case, has_op_cases):
            yield case
    yield from _list_control_cases(variant, cases)


def _has_modified_node(variant: EngineVariant, case: Case) -> bool:
    graphs = (workload.graph for workload in case.workloads)
    return any(variant.applies_to(graph, node) for graph in graphs for node in graph.nodes)


def _get_cost_key(case: Case) -> tuple[bool, bool, int, float]:
    largest_graph = case.workloads[-1].graph
    is_stage_scenario = isinstance(case, ScenarioCase) and case.op is None
    return (
        _is_true_width_stage(case),
        is_stage_scenario,
        len(largest_graph.nodes),
        estimate_work(largest_graph),
    )


def _is_true_width_stage(case: Case) -> bool:
    return case.has_true_widths and case.op is None


def _is_machine_too_busy(score: Score) -> bool:
    contended_result_count = sum("too busy" in result.message for result in score.results)
    return score.is_too_noisy and contended_result_count >= MAX_CONTENDED_RESULT_COUNT


def _is_informative_after_detection(score: Score, case: Case, has_op_cases: bool) -> bool:
    """Return whether `case` could still show a misattribution, or let a peer rule detect the fault."""
    if not score.variant.is_numerical_fault or _is_true_width_stage(case):
        return False
    is_first_stage = case.op is None and all(result.op for result in score.results)
    if is_first_stage:
        return True
    if score.rejecting_rules == set(PEER_RULES):
        return False
    # A rule that accepts each op's own output gains little from the stages, which are slow to trace.
    return case.op is not None or not has_op_cases


def _list_control_cases(variant: EngineVariant, cases: Sequence[Case]) -> list[Case]:
    """List the cheapest case of each unmodified op, to show that the fault does not make it fail."""
    other_op_cases = [
        case
        for case in cases
        if case.op and case.op not in variant.kernels and not isinstance(case, ScenarioCase)
    ]
    other_op_cases.sort(key=_get_cost_key, reverse=True)
    return list({case.op: case for case in other_op_cases}.values())
