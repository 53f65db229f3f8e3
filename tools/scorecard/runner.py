"""Exposes an engine variant as a backend, which the supervisor runs in a worker like any other."""

import time
from collections.abc import Mapping
from dataclasses import asdict
from itertools import chain

import numpy as np

from ttsconform.fixtures.ops.encoding import Array, decode_tensor
from ttsconform.fixtures.ops.graph import Graph, Node
from ttsconform.runners.backends import Backend
from ttsconform.runners.lowering_table import get_lowering
from ttsconform.runners.protocol import Description, NodeCallback
from ttsconform.suites.cases.tiers import ALL_WEIGHT_TYPES
from ttsconform.suites.cases.workload import compute_signature
from ttsconform.suites.checks.roofline import DeviceRates
from ttsconform.tools.scorecard.correct_variants import CORRECT_VARIANTS
from ttsconform.tools.scorecard.engine import KERNELS
from ttsconform.tools.scorecard.faults import FAULTS
from ttsconform.tools.scorecard.faults.generated import GENERATED_GROUPS
from ttsconform.tools.scorecard.variant import F32_CONTRACT, Declaration, EngineVariant, KernelCall

ENGINE_NAME = "numpy"
VARIANTS = {
    variant.name: variant for variant in (*FAULTS, *chain(*GENERATED_GROUPS.values()), *CORRECT_VARIANTS)
}


def create_backend(variant: EngineVariant, rates: DeviceRates) -> Backend:
    """Create the backend for `variant`. Timing faults compute their delays from `rates`."""
    options = {"variant_name": variant.name, "rates": asdict(rates)}
    return Backend(variant.name, f"{__name__}:create_runner", options=options, weight_types=ALL_WEIGHT_TYPES)


def create_runner(variant_name: str, rates: dict[str, float]) -> "VariantRunner":
    """Create the runner inside the worker. `rates` holds the fields of DeviceRates."""
    return VariantRunner(VARIANTS[variant_name], DeviceRates(**rates))


class VariantRunner:
    """Implements the runner protocol for an engine variant. Only a timing fault needs `rates`."""

    def __init__(self, variant: EngineVariant, rates: DeviceRates | None = None) -> None:
        self.variant = variant
        self._rates = rates
        self._seen_signatures: set[bytes] = set()

    def describe(self) -> Description:
        """Describe the engine."""
        return Description(ENGINE_NAME, np.__version__, "", "cpu", "", self.variant.summary)

    def contract(self, graph: Graph, node: Node) -> Declaration:
        """Return the precision contract of `node`."""
        return self.variant.contract if self.variant.applies_to(graph, node) else F32_CONTRACT

    def load(self, graph: Graph, weights: Mapping[str, Array]) -> "VariantProgram":
        """Decode the weights to f32, and return the program for `graph`."""
        tensors = {name: decode_tensor(weights[name], spec.dtype) for name, spec in graph.weights.items()}
        return VariantProgram(self, graph, tensors)

    def inject_delay(self, graph: Graph, node: Node) -> None:
        """Sleep for the variant's delay on `node`, if the variant is a timing fault."""
        if self.variant.get_delay_seconds is None:
            return
        assert self._rates is not None
        node_graph = graph.extract_node(node)
        signature = compute_signature(node_graph)
        call = KernelCall(node_graph, self._rates, is_new_shape=signature not in self._seen_signatures)
        time.sleep(self.variant.get_delay_seconds(call))
        self._seen_signatures.add(signature)


class VariantProgram:
    """A loaded graph, which runs node by node and keeps every tensor."""

    def __init__(self, runner: VariantRunner, graph: Graph, tensors: dict[str, Array]) -> None:
        self._runner = runner
        self._graph = graph
        self._tensors = tensors
        self._is_modified = [runner.variant.applies_to(graph, node) for node in graph.nodes]
        self._kernels = [
            get_lowering(runner.variant.kernels if is_modified else KERNELS, node, ENGINE_NAME)
            for node, is_modified in zip(graph.nodes, self._is_modified, strict=True)
        ]

    def write(self, name: str, values: Array) -> None:
        """Copy `values` to the input `name`."""
        self._tensors[name] = np.array(values)

    def run(self, entering: NodeCallback) -> None:
        """Run the graph once, calling `entering` with each node's index."""
        with np.errstate(all="ignore"):
            for index, node in enumerate(self._graph.nodes):
                entering(index)
                if self._is_modified[index]:
                    self._runner.inject_delay(self._graph, node)
                inputs = [self._tensors[name] for name in node.inputs]
                result = self._kernels[index](*inputs, **node.attrs)
                outputs = result if node.extra_outputs else (result,)
                self._tensors.update(zip(node.outputs, outputs, strict=True))

    def read(self, name: str) -> Array:
        """Return the tensor `name`."""
        return self._tensors[name]

    def close(self) -> None:
        """Free all tensors."""
        self._tensors.clear()
