"""A golden's recorded stage, with the methods that resize it and create scenario cases from it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from msgspec.structs import replace

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.graph import Graph, Node, Spec, WeightType
from ttsconform.fixtures.ops.seeding import create_seeded_sources
from ttsconform.fixtures.ops.sources import Source, load_values
from ttsconform.golden.format import Manifest, Recording
from ttsconform.golden.store import Golden
from ttsconform.suites.cases.workload import Workload
from ttsconform.suites.execution.scenario_session import ScenarioCase, ScenarioScript, check_each_workload

type WorkloadBuilder = Callable[[], Iterable[Workload]]

KIND_PREFIX = "scenario-"
# Besides the ops with a signal layout, these do not treat each row of their input independently.
ROW_REARRANGING_OPS = ("slice", "concat", "transpose")


def create_op_case(
    manifest: Manifest,
    stage_name: str,
    op: str,
    scenario_name: str,
    build_workloads: WorkloadBuilder,
    script: ScenarioScript = check_each_workload,
    *,
    weight_type: WeightType = "f32",
    mode: str = "",
) -> ScenarioCase:
    """Create a scenario case for a single op on seeded tensors."""
    return ScenarioCase(
        manifest=manifest,
        stage=stage_name,
        op=op,
        node_name="seeded",
        kind=KIND_PREFIX + scenario_name,
        weight_type=weight_type,
        build_workloads=lambda: list(build_workloads()),
        script=script,
        mode=mode,
    )


@dataclass(frozen=True, eq=False)
class RecordedStage:
    """The recording of a whole stage. It is classified by the structure of its graph, not by its name."""

    golden: Golden
    recording: Recording

    @property
    def name(self) -> str:
        """The stage's name in case ids."""
        return self.recording.stage

    @property
    def graph(self) -> Graph:
        """The graph as recorded."""
        return self.recording.graph

    @cached_property
    def cache_inputs(self) -> list[str]:
        """The names of the inputs that are KV caches."""
        return self._list_inputs_with_role("cache")

    @cached_property
    def position_inputs(self) -> list[str]:
        """The names of the inputs that hold positions."""
        return self._list_inputs_with_role("positions")

    @cached_property
    def updated_caches(self) -> dict[str, str]:
        """For each cache input, the name of the tensor that is this cache with the new rows written."""
        return {node.inputs[0]: node.output for node in self.graph.nodes if node.schema.overwrites_cache}

    @property
    def is_decoder(self) -> bool:
        """Whether this is one step over a KV cache. With more input rows, the same graph is a prefill."""
        mixes_rows = any(
            node.schema.has_signal_layout or node.op in ROW_REARRANGING_OPS for node in self.graph.nodes
        )
        if mixes_rows or not self.cache_inputs:
            return False
        return len(self.position_inputs) == 1 and self._has_row_count(1)

    @property
    def is_vocoder(self) -> bool:
        """Whether this converts one input row per frame to audio."""
        output_kinds = [self.recording.output_kinds.get(name) for name in self.graph.outputs]
        if output_kinds != ["audio"] or self.cache_inputs:
            return False
        return self._has_row_count(self.recording.frame_count)

    @cached_property
    def recorded_workload(self) -> Workload:
        """The recorded graph with its recorded inputs and weights."""
        sources = {name: self.golden.get_source(key) for name, key in self.recording.tensors.items()}
        return Workload(self.graph, sources)

    def resize_graph(self, row_count: int, cache_capacity: int = 0) -> Graph:
        """Return a decoder's or a vocoder's graph with `row_count` rows in each input.

        The caches get `cache_capacity` rows, or `row_count` if that is 0.
        """
        cache_row_count = cache_capacity or row_count
        inputs = {}
        for name, spec in self.graph.inputs.items():
            input_row_count = cache_row_count if name in self.cache_inputs else row_count
            inputs[name] = Spec((input_row_count, *spec.shape[1:]), spec.dtype)
        return Graph(inputs, self.graph.weights, self.graph.nodes, self.graph.outputs)

    def add_cache_outputs(self, graph: Graph) -> Graph:
        """Return `graph` with the updated caches among its outputs."""
        outputs = dict.fromkeys((*graph.outputs, *self.updated_caches.values()))
        return replace(graph, outputs=tuple(outputs))

    def select_input_rows(self, workload: Workload, row_indices: Array) -> dict[str, Array]:
        """Return the rows at `row_indices` of each input of `workload` that is not a cache."""
        return {
            name: load_values(workload.sources[name], spec)[row_indices]
            for name, spec in workload.graph.inputs.items()
            if name not in self.cache_inputs
        }

    def create_seeded_inputs(self, seed: int) -> dict[str, Source]:
        """Create other codes and hidden states from `seed`. Caches and positions are left out."""
        sources = create_seeded_sources(self.graph, seed)
        excluded_names = (*self.cache_inputs, *self.position_inputs)
        return {name: sources[name] for name in self.graph.inputs if name not in excluded_names}

    def create_workload(
        self, graph: Graph, inputs: Mapping[str, Source] | None = None, *, length: int = 0, label: str = ""
    ) -> Workload:
        """Pair a variant of the stage's graph with the recorded weights. Inputs not given are seeded."""
        sources = {name: self.recorded_workload.explicit_sources[name] for name in self.graph.weights}
        sources.update(inputs or {})
        return Workload(graph, sources, length=length, label=label)

    def create_stage_case(
        self,
        scenario_name: str,
        build_workloads: WorkloadBuilder,
        script: ScenarioScript = check_each_workload,
        *,
        weight_type: WeightType = "f32",
        length_unit: str = "",
        mode: str = "",
    ) -> ScenarioCase:
        """Create a scenario case for the whole stage.

        `build_workloads` must include the largest graph that `script` loads: only these workloads are
        checked against the watchdog timeout beforehand.
        """
        return ScenarioCase(
            manifest=self.golden.manifest,
            stage=self.name,
            op=None,
            node_name=self.recording.name,
            kind=KIND_PREFIX + scenario_name,
            weight_type=weight_type,
            build_workloads=lambda: list(build_workloads()),
            length_unit=length_unit,
            output_kinds=self.recording.output_kinds,
            script=script,
            mode=mode,
        )

    def find_largest_nodes(self, is_selected: Callable[[Node], bool]) -> list[Node]:
        """Return, for each op, the selected node with the most work. Among equals, the last one wins."""
        nodes = sorted(filter(is_selected, self.graph.nodes), key=self.graph.compute_work)
        return list({node.op: node for node in nodes}.values())

    def _list_inputs_with_role(self, role: str) -> list[str]:
        names_with_role = {node.roles.get(role) for node in self.graph.nodes}
        return [name for name in self.graph.inputs if name in names_with_role]

    def _has_row_count(self, row_count: int) -> bool:
        return all(
            spec.shape[0] == row_count
            for name, spec in self.graph.inputs.items()
            if name not in self.cache_inputs
        )
