"""The types of case. A case is what is run, on any backend, to reach one verdict."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from ttsconform.golden.format import Manifest, OutputKind
from ttsconform.runners.backends import Backend
from ttsconform.suites.cases.workload import Workload


@dataclass(eq=False, kw_only=True)
class Case:
    """The identity of a case, its workloads, and the properties that select how it is checked."""

    manifest: Manifest
    stage: str
    op: str | None  # None for a whole stage
    node_name: str  # for a whole stage, the name of the variant
    kind: str  # a label in the id and in the results; it selects no behaviour
    weight_type: str
    build_workloads: Callable[[], list[Workload]]  # deferred, because most runs select few cases
    has_true_widths: bool = False  # the shapes are those of the real model
    call_count: int = 1  # the nodes in one run of the stage that share this node's signature
    length_unit: str = ""  # what `Workload.length` counts
    output_kinds: Mapping[str, OutputKind] = field(default_factory=dict)
    mode: str = ""  # only backends that list this mode run the case
    samples_output: bool = False  # a large output is checked on a sample of its elements
    is_exact: bool = False  # every partial sum is an integer, so no contract widens the bound
    is_shared_across_models: bool = False  # identical for every model, so only one model's copy is run

    @property
    def id(self) -> str:
        """The stable identifier used by pytest, results, expectations and the dashboard."""
        # The weight type comes last, so that no id is a substring of another and `-k ID` selects one case.
        return "/".join(
            (self.manifest.model, self.stage, self.op or "stage", self.node_name, self.kind, self.weight_type)
        )

    @cached_property
    def workloads(self) -> list[Workload]:
        """The workloads, shortest first."""
        return self.build_workloads()

    def is_offered_by(self, backend: Backend) -> bool:
        """Whether `backend` declares the ops, the weight type and the mode that this case needs."""
        if backend.ops and not self._list_ops() <= set(backend.ops):
            return False
        return self.weight_type in backend.weight_types and self.mode in ("", *backend.modes)

    def _list_ops(self) -> set[str]:
        if self.op:
            return {self.op}
        graphs = [each.graph for each in self.manifest.recordings if each.stage == self.stage]
        graphs += [each.graph for each in self.manifest.templates if each.stage == self.stage]
        return {node.op for graph in graphs for node in graph.nodes}


@dataclass(eq=False, kw_only=True)
class ReplayCase(Case):
    """An op or a stage on the tensors that a golden recorded."""

    kind: str = "replay"


@dataclass(eq=False, kw_only=True)
class SweepCase(Case):
    """An op or a stage at true widths, on seeded tensors of increasing length."""

    kind: str = "ladder"
    samples_output: bool = True


@dataclass(eq=False, kw_only=True)
class ProbeCase(Case):
    """An op on seeded tensors that are designed to expose one kind of fault."""
