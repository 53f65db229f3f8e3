"""A workload: one graph with the sources of its tensors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import msgspec

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.graph import Graph
from ttsconform.fixtures.ops.seeding import create_seeded_sources
from ttsconform.fixtures.ops.sources import Source


@dataclass(eq=False)
class Workload:
    """One graph with its tensors: a whole case, or one point of a length sweep."""

    graph: Graph
    explicit_sources: Mapping[str, Source] = field(default_factory=dict)  # the other tensors are seeded
    length: int = 0  # in a length sweep
    frame_count: int = 0  # the frames of audio that a whole stage produces
    load_exact_outputs: Callable[[], dict[str, Array]] | None = (
        None  # if a golden stores the oracle's outputs
    )
    mode: str = ""  # the runner's mode
    label: str = ""  # identifies the workload in a scenario's messages

    @cached_property
    def sources(self) -> dict[str, Source]:
        """The source of every input and weight."""
        return create_seeded_sources(self.graph) | dict(self.explicit_sources)


def compute_signature(graph: Graph) -> bytes:
    """Return a key that is equal for single-node graphs that differ only in tensor names and values."""
    (node,) = graph.nodes
    if node.native:
        return msgspec.json.encode((node.op, node.native))
    return msgspec.json.encode((node.op, node.attrs, [graph.specs[name] for name in node.inputs]))


def format_shapes(graph: Graph) -> str:
    """Describe a single node's inputs, attributes and outputs, or a stage's size and first output."""
    if len(graph.nodes) > 1:
        return f"{len(graph.nodes)} nodes -> {graph.specs[graph.outputs[0]]}"
    (node,) = graph.nodes
    if node.native:
        return node.native.arguments
    arguments = [f"{role} {graph.specs[name]}" for role, name in node.roles.items()]
    arguments += [f"{name}={value:g}" for name, value in node.attrs.items()]
    outputs = [str(graph.specs[name]) for name in node.outputs]
    return f"{', '.join(arguments)} -> {', '.join(outputs)}"


def estimate_work(graph: Graph) -> float:
    """Return the total FLOPs of `graph`. A node without arithmetic counts its bytes instead."""
    return sum(work.flops or work.nbytes for work in map(graph.compute_work, graph.nodes))
