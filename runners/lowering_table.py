"""Access to an engine's `LOWERINGS` table, which maps each op name to the function that implements it.

A lowering returns one value, or a tuple with a value for each output if its node has several.
"""

from collections.abc import Mapping

from ttsconform.fixtures.ops.graph import Node
from ttsconform.runners.protocol import Unsupported


def get_lowering[T](lowerings: Mapping[str, T], node: Node, engine_name: str) -> T:
    """Return the entry of `lowerings` for the node's op, or raise Unsupported if there is none."""
    if node.op not in lowerings:
        raise Unsupported(f"{node.output} ({node.op}): the {engine_name} runner has no lowering for this op")
    return lowerings[node.op]


def map_outputs[T](node: Node, result: T | tuple[T, ...]) -> dict[str, T]:
    """Return the `result` of the node's lowering, keyed by output name."""
    values = result if isinstance(result, tuple) else (result,)
    return dict(zip(node.outputs, values, strict=True))
