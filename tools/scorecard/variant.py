"""What the scorecard scores: the plain engine with some kernels replaced, correctly or by a fault."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

from ttsconform.fixtures.ops.graph import Graph, Node, WeightType
from ttsconform.fixtures.ops.precision import Contract
from ttsconform.suites.checks.roofline import DeviceRates
from ttsconform.suites.results.schema import Verdict
from ttsconform.tools.scorecard.engine import KERNELS, Kernel

F32_CONTRACT = Contract()


class KernelCall(NamedTuple):
    """The properties of a call on which the delay of a timing fault may depend."""

    graph: Graph  # holds only the called node
    rates: DeviceRates  # from which the suite derives the device's latency ceilings
    is_new_shape: bool


type Declaration = Contract | tuple[Contract, ...]
type NodeFilter = Callable[[Graph, Node], bool]
type DelayFunction = Callable[[KernelCall], float]


def _accept_any_node(graph: Graph, node: Node) -> bool:
    return True


@dataclass(frozen=True)
class EngineVariant:
    """The plain engine with `kernels` used for the nodes that `weight_type` and `node_filter` select."""

    name: str
    summary: str
    kernels: Mapping[str, Kernel]
    _: KW_ONLY
    contract: Declaration = F32_CONTRACT  # declared for the modified nodes; all others declare f32
    weight_type: WeightType = "f32"
    node_filter: NodeFilter = _accept_any_node
    get_delay_seconds: DelayFunction | None = None
    expected_verdicts: tuple[Verdict, ...] = ()  # those that detect the fault; empty for a correct variant
    watchdog_seconds: float | None = None
    is_generated: bool = False  # each op in `kernels` has a fault of its own, and no peer is scored

    @property
    def is_fault(self) -> bool:
        """Whether the suite should fail this variant."""
        return bool(self.expected_verdicts)

    @property
    def is_numerical_fault(self) -> bool:
        """Whether the fault is in the output values, so that the peer rules can detect it too."""
        return self.expected_verdicts == ("wrong",) and not self.is_generated

    @property
    def is_plain(self) -> bool:
        """Whether this is the unmodified engine."""
        return self.kernels is KERNELS

    @property
    def is_timed(self) -> bool:
        """Whether latency verdicts count: for a timing fault, and for the plain engine as its control."""
        return self.get_delay_seconds is not None or self.is_plain

    def applies_to(self, graph: Graph, node: Node) -> bool:
        """Return whether `node` runs one of this variant's `kernels`."""
        has_weight_type = self.is_plain or graph.get_weight_type(node) == self.weight_type
        return has_weight_type and node.op in self.kernels and self.node_filter(graph, node)


def create_value_fault(
    name: str,
    op: str,
    summary: str,
    kernel: Kernel,
    *,
    contract: Declaration = F32_CONTRACT,
    weight_type: WeightType = "f32",
    node_filter: NodeFilter = _accept_any_node,
) -> EngineVariant:
    """Create a fault that runs `kernel` for `op`, and that the suite should report as `wrong`."""
    return EngineVariant(
        name,
        summary,
        {op: kernel},
        contract=contract,
        weight_type=weight_type,
        node_filter=node_filter,
        expected_verdicts=("wrong",),
    )


def create_timing_fault(
    name: str,
    op: str,
    summary: str,
    get_delay_seconds: DelayFunction,
    *,
    node_filter: NodeFilter = _accept_any_node,
    expected_verdict: Verdict = "slow",
    watchdog_seconds: float | None = None,
) -> EngineVariant:
    """Create a fault that sleeps before each call of `op`, and returns correct values."""
    return EngineVariant(
        name,
        summary,
        {op: KERNELS[op]},
        node_filter=node_filter,
        get_delay_seconds=get_delay_seconds,
        expected_verdicts=(expected_verdict,),
        watchdog_seconds=watchdog_seconds,
    )
