"""The messages between a supervisor and its worker: one line of JSON for each request and each reply."""

from typing import Any, Literal

from msgspec import Raw, Struct

from ttsconform.fixtures.ops.graph import Graph
from ttsconform.fixtures.ops.sources import Source

# Distinguishes replies from text that start-up hooks print before the worker redirects its stdout.
REPLY_PREFIX = b"\x1ettsconform "
# The file in the scratch directory that holds the index of the running node, as one int64.
NODE_INDEX_FILE_NAME = "node"
OUTPUTS_FILE_NAME = "outputs"  # consecutive .npy records; a graph may have hundreds of outputs

FailureVerdict = Literal[
    "wrong", "not-run", "unsupported", "fallback", "too-large", "device-lost", "crash", "hang"
]


class CreateRunner(Struct, tag=True):
    """Create the runner. The reply is its Description."""

    factory: str  # "module:function"
    options: dict[str, Any]


class CallFunction(Struct, tag=True):
    """Call `function` with `options` as keyword arguments. The reply is its return value."""

    function: str  # "module:function"
    options: dict[str, Any]


class LoadGraph(Struct, tag=True):
    """Replace the loaded program and write its inputs. The reply is the declared contracts of each node."""

    graph: Graph
    sources: dict[str, Source]
    mode: str = ""
    keep_loaded: bool = False  # keep the previous program on the device, for ResumeProgram


class ResumeProgram(Struct, tag=True):
    """Close the current program, and return to the one that `keep_loaded` preserved."""


class WriteInputs(Struct, tag=True):
    """Replace the values of the inputs that `sources` names."""

    sources: dict[str, Source]


class RunProgram(Struct, tag=True):
    """Run up to `count` times, starting no run after `max_seconds`. The reply is a list of RunTiming."""

    count: int
    max_seconds: float


class ReadOutputs(Struct, tag=True):
    """Save the outputs as OUTPUTS_FILE_NAME in the scratch directory."""

    is_deviant: bool = False  # those of the run that differed most from the first, instead of the last run's


class QueryMemory(Struct, tag=True):
    """Measure the worker's memory. The reply is a MemoryUsage."""


Request = (
    CreateRunner
    | CallFunction
    | LoadGraph
    | ResumeProgram
    | WriteInputs
    | RunProgram
    | ReadOutputs
    | QueryMemory
)


class RunTiming(Struct):
    """The duration of one run of a program."""

    seconds: float
    submission_seconds: float | None  # the longest submission, if the runner splits its work
    is_deviant: bool = False  # its outputs differ from the first run's more than any earlier run's did
    peak_bytes: int = 0  # on a request's last run: the most host memory added since before the load


class Reply(Struct):
    """The worker's reply to a request: an encoded value, or a failure with its message."""

    value: Raw = Raw(b"null")
    failure: FailureVerdict | None = None
    message: str = ""
