"""The precisions that `--precision` and `--weights` can declare for an engine."""

from math import prod
from typing import NamedTuple

from ttsconform.fixtures.ops.graph import Graph, Node, WeightType
from ttsconform.fixtures.ops.precision import Contract
from ttsconform.runners.ggml import contracts as ggml_contracts

# Precisions with the same contract for every node.
UNIFORM_CONTRACTS = {
    "f32": Contract(transforms=True),
    "tf32": Contract("tf32", transforms=True),
    "f16": Contract("f16", "f32", "f16", transforms=True),
    "f16-sums": Contract("f16", "f16", "f16", transforms=True),
    "bf16": Contract("bf16", "f32", "bf16", transforms=True),
}
GGML_TRAITS = {
    f"ggml-{kind}": ggml_contracts.GgmlTraits(kind, device_report="", features=frozenset())
    for kind in ggml_contracts.PRODUCT_SUMMARIES
}
PRECISION_NAMES = (*UNIFORM_CONTRACTS, *GGML_TRAITS)


class DeclaredPrecision(NamedTuple):
    """An engine's arithmetic, as one of PRECISION_NAMES, and the type of its weights."""

    name: str
    weight_type: WeightType

    def get_contract(self, graph: Graph, node: Node) -> Contract:
        """Return the contract of `node`. The weights of `graph` must have the declared type."""
        if self.name in UNIFORM_CONTRACTS:
            return UNIFORM_CONTRACTS[self.name]
        if node.op == "conv1d":
            # Engines call ggml_conv_1d, whose im2col is f16 for every weight type.
            graph = graph.extract_node(node).with_weight_type("f16")
        contracts = ggml_contracts.list_contracts(GGML_TRAITS[self.name], graph, node)
        # A dump cannot be probed, so the loosest applies. One row always takes an f32 vector kernel.
        is_one_row = node.schema.is_linear and prod(graph.specs[node.output].shape[:-1]) == 1
        return contracts[0] if is_one_row and graph.get_weight_type(node) == "f32" else contracts[-1]

    def __str__(self) -> str:
        if self.name in UNIFORM_CONTRACTS:
            arithmetic = str(UNIFORM_CONTRACTS[self.name])
        else:
            arithmetic = ggml_contracts.describe_precision(GGML_TRAITS[self.name]).rstrip(".")
        return f"Declared as {self.name}, with {self.weight_type} weights: {arithmetic}."
