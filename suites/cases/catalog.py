"""Lists the op cases and stage cases that a tier generates from a golden."""

from collections.abc import Sequence

from ttsconform.golden.store import Golden
from ttsconform.suites.cases.case_types import Case
from ttsconform.suites.cases.op_cases import generate_op_cases
from ttsconform.suites.cases.stage_cases import generate_stage_cases
from ttsconform.suites.cases.tiers import Tier


def generate_cases(golden: Golden, tier: Tier) -> list[Case]:
    """Return all cases of `golden` except the scenarios.

    Op cases come first, so that an op that hangs is known before a stage that contains it runs.
    """
    return generate_op_cases(golden, tier) + generate_stage_cases(golden, tier)


def remove_duplicate_shared_cases(cases: Sequence[Case]) -> list[Case]:
    """Keep the cases that are identical for every model only for the first model that has any."""
    first_manifest = next((case.manifest for case in cases if case.is_shared_across_models), None)
    return [case for case in cases if not case.is_shared_across_models or case.manifest is first_manifest]
