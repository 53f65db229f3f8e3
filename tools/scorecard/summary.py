"""Formats scores as text."""

from collections import Counter
from collections.abc import Sequence

from ttsconform.tools.scorecard.peer_rules import PEER_RULES
from ttsconform.tools.scorecard.score import Outcome, Score
from ttsconform.tools.scorecard.variant import EngineVariant

MAX_LISTED_OP_COUNT = 6
OUTCOME_COLUMN_WIDTH = 12


def format_title(variant: EngineVariant) -> str:
    """Format the variant's name, modified ops and summary as one line."""
    ops = ", ".join(variant.kernels) if len(variant.kernels) <= MAX_LISTED_OP_COUNT else "every op"
    return f"{variant.name} ({ops}): {variant.summary}"


def format_score(score: Score) -> str:
    """Format one variant's outcome, the results that determine it, and the peer rules that erred."""
    lines = [f"{score.outcome:<{OUTCOME_COLUMN_WIDTH}}{format_title(score.variant)}"]
    shown_results = score.false_alarms
    if not shown_results and score.detecting_result:
        shown_results = [score.detecting_result]
    for result in shown_results:
        lines.append(f"{result.verdict} in {result.id}: {result.diagnosis or result.message}")

    accepting_rules = [name for name in PEER_RULES if name not in score.rejecting_rules]
    rejecting_rules = [name for name in PEER_RULES if name in score.rejecting_rules]
    if score.variant.is_numerical_fault and accepting_rules:
        lines.append(f"missed by {', '.join(accepting_rules)}")
    if not score.variant.is_fault:
        max_error_ratio = max((max(accuracy.worst, accuracy.rms) for accuracy in score.accuracies), default=0)
        lines.append(
            f"{len(score.accuracies)} of {len(score.results)} cases checked, "
            f"at up to {max_error_ratio:.2f} of a limit"
        )
        if rejecting_rules:
            lines.append(f"rejected by {', '.join(rejecting_rules)}")
    separator = "\n" + " " * OUTCOME_COLUMN_WIDTH
    return separator.join(lines)


def format_rule_table(scores: Sequence[Score]) -> str:
    """Format a Markdown table of the faults that each rule caught and the correct variants it rejected."""
    fault_scores = [score for score in scores if score.variant.is_numerical_fault]
    correct_scores = [score for score in scores if not score.variant.is_fault]
    caught_counts = Counter(name for score in fault_scores for name in score.rejecting_rules)
    rejected_counts = Counter(name for score in correct_scores for name in score.rejecting_rules)
    caught_counts["ttsconform"] = sum(score.detecting_result is not None for score in fault_scores)
    rejected_counts["ttsconform"] = sum(bool(score.false_alarms) for score in correct_scores)

    rule_names = ["ttsconform", *PEER_RULES]
    caught_header = f"numerical faults caught, of {len(fault_scores)}"
    rejected_header = f"correct engines rejected, of {len(correct_scores)}"
    name_width = max(map(len, rule_names))
    caught_width = len(caught_header)
    rejected_width = len(rejected_header)
    rows = [
        ("rule", caught_header, rejected_header),
        ("-" * name_width, "-" * caught_width, "-" * rejected_width),
        *((name, str(caught_counts[name]), str(rejected_counts[name])) for name in rule_names),
    ]
    return "\n".join(
        f"| {name:<{name_width}} | {caught:>{caught_width}} | {rejected:>{rejected_width}} |"
        for name, caught, rejected in rows
    )


def format_totals(scores: Sequence[Score]) -> str:
    """Format the numbers of faults caught and of cases run."""
    outcome_counts = Counter(
        score.outcome for score in scores if score.variant.is_fault and not score.variant.is_generated
    )
    case_count = sum(len(score.results) for score in scores)
    text = (
        f"Of all {outcome_counts.total()} faults, the suite caught {outcome_counts[Outcome.CAUGHT]} "
        f"without failing another op. We chose the faults ourselves. {case_count:,} cases ran."
    )
    for op_count, label in (
        (1, "generic faults, each in one op"),
        (2, "pairs of generic faults, each in two ops"),
    ):
        generated = [
            score for score in scores if score.variant.is_generated and len(score.variant.kernels) == op_count
        ]
        if generated:
            caught_count = sum(score.outcome is Outcome.CAUGHT for score in generated)
            text += f"\nOf {len(generated)} {label}, it caught {caught_count}."
    noisy_count = outcome_counts[Outcome.TOO_NOISY]
    if noisy_count:
        text += f"\nThe machine was too busy to score {noisy_count}: run those again when it is idle."
    return text
