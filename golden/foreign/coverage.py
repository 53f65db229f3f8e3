"""The fraction of a model's FLOPs that its op cases represent.

Covered and uncovered calls are counted alike: two FLOPs for each multiply-add of a product, one for each
element of other arithmetic, and none for data movement.
"""

from collections import Counter
from dataclasses import dataclass, field

MIN_ITEMIZED_FRACTION = 1e-4  # an op with a smaller fraction of the FLOPs is listed by name only


@dataclass
class OpCounts:
    """Call and FLOP counts, by the op name of the model's framework."""

    call_counts: Counter[str] = field(default_factory=Counter)
    flops: Counter[str] = field(default_factory=Counter)

    def add_call(self, op_name: str, flops: int) -> None:
        """Count one call of `op_name`."""
        self.call_counts[op_name] += 1
        self.flops[op_name] += flops


@dataclass
class Coverage:
    """The covered and uncovered calls of a recording. `str()` gives the report."""

    covered: OpCounts = field(default_factory=OpCounts)
    uncovered: OpCounts = field(default_factory=OpCounts)
    unknown_flop_calls: Counter[str] = field(default_factory=Counter)  # uncovered, with no FLOP formula
    case_count: int = 0

    @property
    def call_count(self) -> int:
        """The number of calls, covered or not."""
        return (
            self.covered.call_counts.total()
            + self.uncovered.call_counts.total()
            + self.unknown_flop_calls.total()
        )

    @property
    def total_flops(self) -> int:
        """The FLOPs of all calls that have a formula."""
        return self.covered.flops.total() + self.uncovered.flops.total()

    @property
    def covered_fraction(self) -> float:
        """The fraction of `total_flops` that is covered: an upper bound if there are `unknown_flop_calls`."""
        return self.covered.flops.total() / max(self.total_flops, 1)

    def __str__(self) -> str:
        percentage = f"{int(self.covered_fraction * 1000) / 10}%"  # rounded down
        if self.unknown_flop_calls:
            percentage = f"at most {percentage}"
        lines = [
            f"{self.case_count} op cases stand for {self.covered.call_counts.total():,} calls, "
            f"and cover {percentage} of {self.total_flops / 1e9:.3g} GFLOP."
        ]
        if uncovered_lines := self._format_uncovered_ops():
            lines += ["Not covered:", *uncovered_lines]
        return "\n".join(lines)

    def _format_uncovered_ops(self) -> list[str]:
        lines = [f"  unknown  {op_name}, {count:,}x" for op_name, count in self.unknown_flop_calls.items()]
        minor_op_names = []
        for op_name, flops in self.uncovered.flops.most_common():
            if flops > MIN_ITEMIZED_FRACTION * self.total_flops:
                call_count = self.uncovered.call_counts[op_name]
                lines.append(f"  {flops / self.total_flops:7.2%}  {op_name}, {call_count:,}x")
            else:
                minor_op_names.append(op_name)
        if minor_op_names:
            lines.append(f"  each under {MIN_ITEMIZED_FRACTION:.2%}: {', '.join(sorted(minor_op_names))}")
        return lines
