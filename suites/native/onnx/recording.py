"""A golden's ONNX model with its inputs, and the runs that its cases share on each backend."""

from dataclasses import dataclass, field
from weakref import WeakKeyDictionary, proxy

from ttsconform.fixtures.errors import InputError
from ttsconform.fixtures.native.onnx.model import (
    FEED_FILE_PATTERN,
    MODEL_FILE_NAME,
    ORIGINAL_FILE_NAME,
    Feed,
    OnnxModel,
    read_feed,
    read_model,
)
from ttsconform.golden.store import Golden
from ttsconform.suites.execution.backend_context import BackendContext
from ttsconform.suites.native.onnx.engine import OnnxEngine
from ttsconform.suites.native.onnx.graph_check import GraphChecker
from ttsconform.suites.native.onnx.node_sweep import NodeSweep


@dataclass(eq=False)
class OnnxRecording:
    """The content of a golden's `native-*` files."""

    model: OnnxModel
    original: OnnxModel | None
    feeds: list[Feed]
    sample_rate: int
    _checkers: WeakKeyDictionary[BackendContext, dict[int, GraphChecker]] = field(
        default_factory=WeakKeyDictionary
    )

    def get_checker(self, context: BackendContext, feed_index: int) -> GraphChecker:
        """Return the checked run of one feed on a backend. The first call runs every node."""
        checkers = self._checkers.setdefault(context, {})
        if feed_index not in checkers:
            engine = OnnxEngine(proxy(context))
            feed = self.feeds[feed_index]
            sweep = NodeSweep(engine, self.model, feed).run_nodes()
            checkers[feed_index] = GraphChecker(engine, self.model, feed, sweep, self.sample_rate)
        return checkers[feed_index]


def read_recording(golden: Golden) -> OnnxRecording:
    """Read the ONNX files of `golden`, or raise InputError."""
    directory = golden.directory
    file_names = golden.manifest.files
    try:
        feeds: list[Feed] = []
        while (name := FEED_FILE_PATTERN.format(index=len(feeds))) in file_names:
            feeds.append(read_feed(directory / name))
        if not feeds or MODEL_FILE_NAME not in file_names:
            raise ValueError("it has no model or no inputs")
        model = read_model(directory / MODEL_FILE_NAME)
        original = read_model(directory / ORIGINAL_FILE_NAME) if ORIGINAL_FILE_NAME in file_names else None
    except Exception as error:  # protobuf raises its own exception types
        raise InputError(f"the golden {directory} is unusable: {error}; record it again") from error
    return OnnxRecording(model, original, feeds, golden.manifest.sample_rate)
