"""Which stages, and what fraction of their nodes, a backend's results checked."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ttsconform.suites.results.schema import SKIP_VERDICTS, GoldenInfo, Result

# Probes and scenarios vary a node, and so stand for none of the model's.
MODEL_CASE_KINDS = ("replay", "ladder", "native")


class StageCoverage(NamedTuple):
    """The checks of one stage on one backend."""

    stage: str
    is_whole_checked: bool
    checked_node_count: int  # nodes whose op and shapes were checked alone
    node_count: int  # 0 if the golden does not say


def has_checked_values(result: Result) -> bool:
    """Whether the case's outputs were compared with the oracle's, whatever the outcome."""
    return result.accuracy is not None and result.verdict not in SKIP_VERDICTS


def compute_coverage(golden: GoldenInfo, results: Sequence[Result]) -> list[StageCoverage]:
    """Return the coverage of each stage of `golden` by one backend's `results`."""
    checked = [
        result
        for result in results
        if result.model == golden.model and result.kind in MODEL_CASE_KINDS and has_checked_values(result)
    ]
    whole_stages = {result.stage for result in checked if not result.op}
    # A node has a case for each weight type, and may have both a replay and a length sweep.
    call_counts = {
        (result.stage, result.kind, result.node_name): result.call_count for result in checked if result.op
    }
    totals: Counter[tuple[str, str]] = Counter()
    for (stage, kind, _), call_count in call_counts.items():
        totals[stage, kind] += call_count
    coverages = []
    for stage, node_count in golden.node_counts.items():
        checked_count = max(totals[stage, kind] for kind in MODEL_CASE_KINDS)
        coverages.append(
            StageCoverage(
                stage, stage in whole_stages, min(checked_count, node_count or checked_count), node_count
            )
        )
    return coverages


def describe_coverage(goldens: Sequence[GoldenInfo], results: Sequence[Result]) -> list[str]:
    """Return a line for each of `goldens` that says what one backend's `results` checked."""
    lines = []
    for golden in goldens:
        stages = compute_coverage(golden, results)
        if not stages:
            continue
        whole = [stage.stage for stage in stages if stage.is_whole_checked]
        not_whole = [stage.stage for stage in stages if not stage.is_whole_checked]
        clauses = [f"{_describe_node_fraction(stages)} checked alone"]
        if whole:
            clauses.append(f"checked whole: {', '.join(whole)}")
        if not_whole:
            clauses.append(f"not checked whole: {', '.join(not_whole)}")
        lines.append(f"{golden.model}: {'; '.join(clauses)}")
    return lines


def _describe_node_fraction(stages: Sequence[StageCoverage]) -> str:
    checked_count = sum(stage.checked_node_count for stage in stages)
    if not all(stage.node_count for stage in stages):
        return f"{checked_count:,} nodes of an unknown total"
    node_count = sum(stage.node_count for stage in stages)
    return f"{checked_count:,} of {node_count:,} nodes ({100 * checked_count // node_count}%)"
