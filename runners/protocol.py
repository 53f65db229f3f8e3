"""The interface of a runner: it loads a graph, runs it and reads the outputs. The suite times and checks."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Literal, Protocol, runtime_checkable

from msgspec import Struct

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.graph import Graph, Node
from ttsconform.fixtures.ops.precision import Contract

# Receives the index of the node that is about to run, or NO_NODE_INDEX.
type NodeCallback = Callable[[int], None]

NO_NODE_INDEX = -1  # a failure at this point cannot be attributed to one node


class Unavailable(Exception):
    """The engine, driver or device is absent. The message names the cause and the remedy."""


class Unsupported(Exception):
    """The engine explicitly rejects a node. The message names the node."""


class Fallback(Exception):
    """The engine would run a node on another device without notifying its user."""


class TooLarge(Exception):
    """The graph exceeds the device's memory or limits."""


class DeviceLost(Exception):
    """The driver reported the device as lost. Only a new process can use it again."""


class Description(Struct, frozen=True):
    """The engine and the device of a runner, as shown in reports."""

    engine: str
    version: str
    device: str  # the driver's name for the device; empty for the host CPU
    kind: Literal["cpu", "gpu"]  # a software device, such as lavapipe, is a CPU
    driver: str
    precision: str  # a one-sentence summary of the contracts


class MemoryUsage(Struct):
    """The memory that a worker holds."""

    host_bytes: int  # the resident set size
    device_bytes: int  # 0 if the runner does not report it


class Program(Protocol):
    """A graph that is loaded on a device.

    Its weights and inputs stay on the device between runs, and while another program is loaded.
    """

    def write(self, name: str, values: Array) -> None:
        """Copy the input `name` to the device. `values` may be read-only."""

    def run(self, entering: NodeCallback) -> float | None:
        """Compute the graph, and return when the device has finished. Every run gives the same outputs.

        A program that executes node by node calls `entering` with each node's index. A program that
        splits the work into submissions returns the duration of the longest, in seconds.
        """

    def read(self, name: str) -> Array:
        """Return the output `name` of the last run, in f32."""

    def close(self) -> None:
        """Free the program's device memory."""


class Runner(Protocol):
    """An engine on one device."""

    def describe(self) -> Description:
        """Return the engine's and the device's identification."""

    def contract(self, graph: Graph, node: Node) -> Contract | Sequence[Contract]:
        """Return the precision that the engine's documentation or source allows for `node`.

        If the engine chooses among several arithmetics, return them all, strictest first. A probe
        detects the one in use.
        """

    def load(self, graph: Graph, weights: Mapping[str, Array]) -> Program:
        """Load `graph` on the device, or raise Unsupported, Fallback or TooLarge.

        Each lookup in `weights` generates the tensor again.
        """


def list_declared_contracts(runner: Runner, graph: Graph, node: Node) -> list[Contract]:
    """Return the contracts that `runner` declares for `node`, strictest first."""
    declaration = runner.contract(graph, node)
    return [declaration] if isinstance(declaration, Contract) else list(declaration)


@runtime_checkable
class CountsMemory(Protocol):
    """A runner that reports its device memory. Other runners are checked on host memory only."""

    def device_bytes(self) -> int:
        """Return the number of bytes that are allocated on the device."""


@runtime_checkable
class HasGuardRegions(Protocol):
    """A program that places a known pattern after its tensors, to detect writes out of bounds."""

    def find_overwritten_guard(self) -> str | None:
        """Return the name of a tensor whose guard region has changed, if there is one."""


class HasModes(Protocol):
    """A runner with the alternative execution modes in `Backend.modes`. docs/scenarios.md lists them."""

    def in_mode(self, mode: str) -> Runner:
        """Return a runner on the same device that executes graphs in `mode`."""


@runtime_checkable
class WritesScript(Protocol):
    """A runner that writes reproduction scripts which do not import ttsconform."""

    def script(self, graph: Graph, tensors: Mapping[str, Array], output_directory: Path, /) -> str:
        """Write the script's data files into `output_directory`, and return its Python source.

        `tensors` holds the graph's inputs and weights. The source defines `run()` and `read(name)`.
        It may use `np`, `sys`, `Path`, and `HERE` for the directory that contains the data files.
        """
