"""A backend whose mode selects a scorecard fault, so that one worker serves all the scenario tests."""

from ttsconform.runners.backends import Backend
from ttsconform.suites.cases.tiers import ALL_WEIGHT_TYPES
from ttsconform.tools.scorecard.runner import VARIANTS, VariantRunner
from ttsconform.tools.scorecard.variant import EngineVariant

BACKEND = Backend("variants", "helpers.variant_backend:ModeSelectedRunner", weight_types=ALL_WEIGHT_TYPES)
POOL_SIZE_MIB = 20


class ModeSelectedRunner(VariantRunner):
    """Runs the variant that the mode names, and simulates device memory.

    The mode `device-leak` allocates 1 MiB on each load. `device-pool` does so only on its first 20 loads.
    """

    def __init__(self):
        super().__init__(EngineVariant("plain", "", {}))
        self.leaked_mib = 0
        self.pooled_mib = 0

    def in_mode(self, mode):
        if mode == "device-leak":
            self.leaked_mib += 1
        if mode == "device-pool":
            self.pooled_mib = min(self.pooled_mib + 1, POOL_SIZE_MIB)
        return VariantRunner(VARIANTS[mode]) if mode in VARIANTS else self

    def device_bytes(self):
        return (1 + self.leaked_mib + self.pooled_mib) * 2**20
