"""`ttsconform scorecard`: score the suite and other tools' rules on injected faults and correct engines."""

import argparse
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import cache, partial
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

from ttsconform.fixtures.errors import InputError
from ttsconform.golden.store import goldens_for, open_golden
from ttsconform.suites.api import collect_cases
from ttsconform.suites.cases.case_types import Case
from ttsconform.suites.cases.tiers import TIERS
from ttsconform.suites.results.schema import Result
from ttsconform.tools.scorecard.correct_variants import CORRECT_VARIANTS
from ttsconform.tools.scorecard.faults import FAULT_GROUPS
from ttsconform.tools.scorecard.faults.generated import GENERATED_GROUPS
from ttsconform.tools.scorecard.runner import VARIANTS
from ttsconform.tools.scorecard.score import Score
from ttsconform.tools.scorecard.scoring import score_variant
from ttsconform.tools.scorecard.summary import format_rule_table, format_score, format_title, format_totals
from ttsconform.tools.scorecard.variant import EngineVariant

VARIANT_GROUPS = FAULT_GROUPS | GENERATED_GROUPS | {"correct": CORRECT_VARIANTS}


class CaseOptions(NamedTuple):
    """The options that determine the cases. They are hashable and picklable, which the cases are not."""

    tier_name: str
    model_names: tuple[str, ...]
    golden_directories: tuple[Path, ...]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's options to `parser`."""
    add_option = parser.add_argument
    add_list_option = partial(add_option, action="append", default=[])
    add_option("--tier", choices=tuple(TIERS), default="smoke", help="the tier of cases (default: smoke)")
    add_list_option("--model", metavar="NAME", help="a model (default: all of the tier's); repeatable")
    add_list_option(
        "--golden", type=Path, metavar="DIR", help="a directory from `ttsconform record`; repeatable"
    )
    add_list_option("--only", metavar="NAME", help="one fault, correct engine or group; repeatable")
    add_option("--list", action="store_true", help="list the groups and their members, and run nothing")
    add_option("-n", type=int, default=1, metavar="N", help="score N untimed variants at once (default: 1)")
    add_option("-v", action="store_true", help="show each case's verdict")


def main(arguments: argparse.Namespace) -> int:
    """Score the selected variants. Return 0 if every fault was caught and no correct variant failed."""
    selected_variants = _select_variants(arguments.only)
    if arguments.n < 1:
        raise InputError("-n must be 1 or more")
    if arguments.list:
        for group_name, variant in selected_variants:
            print(f"{group_name:<14}{format_title(variant)}")
        return 0
    options = CaseOptions(arguments.tier, tuple(arguments.model), tuple(arguments.golden))
    _load_cases(options)  # records any missing golden once, before the processes start
    variants = [variant for _, variant in selected_variants]
    scores = []
    for score in _generate_scores(variants, options, process_count=arguments.n):
        scores.append(score)
        print(format_score(score), flush=True)
        if arguments.v:
            for result in score.results:
                print(f"{'':<16}{result.verdict:<12}{result.id}  {result.message}")
    print(f"\n{format_rule_table(scores)}\n\n{format_totals(scores)}")
    return 0 if all(score.outcome.is_success for score in scores) else 1


def _select_variants(names: Sequence[str]) -> list[tuple[str, EngineVariant]]:
    """Return (group name, variant) for each variant that `names` selects, or for all if it is empty."""
    requested_names = {name.strip().casefold() for name in names}
    unknown_names = requested_names - {*VARIANT_GROUPS, *VARIANTS}
    if unknown_names:
        raise InputError(
            f"no fault, correct engine or group is named {min(unknown_names)!r}: "
            "see `ttsconform scorecard --list`"
        )
    return [
        (group_name, variant)
        for group_name, variants in VARIANT_GROUPS.items()
        for variant in variants
        if not requested_names or group_name in requested_names or variant.name in requested_names
    ]


@cache
def _load_cases(options: CaseOptions) -> list[Case]:
    goldens = [open_golden(directory) for directory in options.golden_directories]
    if options.model_names or not goldens:
        goldens += goldens_for(options.tier_name, options.model_names)
    return collect_cases(goldens, TIERS[options.tier_name])


def _score_by_name(options: CaseOptions, variant_name: str) -> tuple[list[Result], set[str]]:
    """Return a variant's results and rejecting rules. A variant holds lambdas, so it cannot be pickled."""
    score = score_variant(VARIANTS[variant_name], _load_cases(options), TIERS[options.tier_name])
    return score.results, score.rejecting_rules


def _generate_scores(
    variants: Sequence[EngineVariant], options: CaseOptions, process_count: int
) -> Iterator[Score]:
    """Score the untimed variants in `process_count` processes, then the timed ones with no contention."""
    parallel_variants = [variant for variant in variants if process_count > 1 and not variant.is_timed]
    # The correct variants run every affected case and take longest, so they start first.
    parallel_variants.sort(key=lambda variant: variant.is_fault)
    with ProcessPoolExecutor(process_count, get_context("spawn")) as pool:
        variants_by_future = {
            pool.submit(_score_by_name, options, variant.name): variant for variant in parallel_variants
        }
        try:
            for future in as_completed(variants_by_future):
                yield Score(variants_by_future[future], *future.result())
        finally:
            pool.shutdown(cancel_futures=True)
    for variant in variants:
        if variant not in parallel_variants:
            yield Score(variant, *_score_by_name(options, variant.name))
