"""Generic faults, injected into every op, and pairs of them in two ops at once."""

from collections.abc import Callable
from itertools import combinations_with_replacement, cycle
from typing import NamedTuple

import numpy as np

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.suites.results.schema import Verdict
from ttsconform.tools.scorecard.arithmetic import wrap_kernel
from ttsconform.tools.scorecard.engine import KERNELS, Kernel, round_to_f16
from ttsconform.tools.scorecard.faults.failures import abort_process
from ttsconform.tools.scorecard.variant import EngineVariant


class GenericFault(NamedTuple):
    """A fault that needs no knowledge of the op."""

    name: str
    summary: str
    transform_output: Callable[[Array], Array]
    verdict: Verdict = "wrong"

    def create_kernel(self, op: str) -> Kernel:
        """Return the kernel of `op` with this fault."""
        return wrap_kernel(op, transform_output=self.transform_output)


def _replace_last_element(output: Array, value: float) -> Array:
    damaged = np.array(output)
    damaged.flat[-1] = value
    return damaged


GENERIC_FAULTS = (
    GenericFault("gain", "the output is 0.01% too large", lambda y: y * np.float32(1.0001)),
    GenericFault("f16", "the output is rounded to f16", round_to_f16),
    GenericFault("unwritten", "the last element stays zero", lambda y: _replace_last_element(y, 0)),
    GenericFault("nan", "the last element is NaN", lambda y: _replace_last_element(y, np.nan)),
    GenericFault("shift", "the output is shifted by one element", lambda y: np.roll(y, 1)),
    GenericFault("abort", "it aborts", abort_process, "crash"),
)


def _create_variant(faults_by_op: dict[str, GenericFault]) -> EngineVariant:
    return EngineVariant(
        "+".join(f"{fault.name}-{op}" for op, fault in faults_by_op.items()),
        ", and ".join(f"in {op} {fault.summary}" for op, fault in faults_by_op.items()),
        {op: fault.create_kernel(op) for op, fault in faults_by_op.items()},
        expected_verdicts=tuple(dict.fromkeys(fault.verdict for fault in faults_by_op.values())),
        is_generated=True,
    )


def _create_pairs() -> tuple[EngineVariant, ...]:
    """Return each pair of generic faults once, in two ops that differ from pair to pair."""
    ops = list(KERNELS)
    half = len(ops) // 2
    op_pairs = zip(ops, ops[half:] + ops[:half], strict=True)
    fault_pairs = combinations_with_replacement(GENERIC_FAULTS, 2)
    return tuple(
        _create_variant(dict(zip(op_pair, fault_pair, strict=True)))
        for fault_pair, op_pair in zip(fault_pairs, cycle(op_pairs))
    )


GENERATED_GROUPS = {
    "generic": tuple(_create_variant({op: fault}) for fault in GENERIC_FAULTS for op in KERNELS),
    "pairs": _create_pairs(),
}
