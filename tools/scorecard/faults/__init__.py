"""The catalog of injected faults, with one module for each group. docs/scorecard.md says how to add one."""

from ttsconform.tools.scorecard.faults import (
    content,
    failures,
    formulas,
    layout,
    memory,
    narrow_types,
    precision,
    probed,
    scenarios,
    size,
    stages,
    timing,
)
from ttsconform.tools.scorecard.variant import EngineVariant

# The keys are the group names that `--only` accepts.
FAULT_GROUPS: dict[str, tuple[EngineVariant, ...]] = {
    "formulas": formulas.FAULTS,
    "precision": precision.FAULTS,
    "probed": probed.FAULTS,
    "narrow-types": narrow_types.FAULTS,
    "layout": layout.FAULTS,
    "size": size.FAULTS,
    "memory": memory.FAULTS,
    "content": content.FAULTS,
    "stages": stages.FAULTS,
    "failures": failures.FAULTS,
    "timing": timing.FAULTS,
    "scenarios": scenarios.FAULTS,
}
FAULTS = tuple(fault for faults in FAULT_GROUPS.values() for fault in faults)
