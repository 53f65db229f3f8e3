"""Runs ONNX models and their segments on one backend, through its supervisor."""

from collections.abc import Collection, Mapping, Sequence
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import onnx

from ttsconform.fixtures.native.onnx.model import Feed, OnnxModel
from ttsconform.fixtures.native.onnx.payload import (
    FEED_INDEX_INPUT,
    OnnxPayload,
    Optimization,
    encode_payload,
)
from ttsconform.fixtures.native.onnx.rewrites import PINNED_SUFFIX, pin_tensors
from ttsconform.fixtures.native.onnx.segments import Segment, SegmentCursor
from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.graph import Graph, NativeCall, Node, Spec
from ttsconform.fixtures.ops.precision import Contract
from ttsconform.fixtures.ops.sources import Source, create_given_source
from ttsconform.runners.isolation.process import WorkerFailure
from ttsconform.suites.cases.workload import Workload
from ttsconform.suites.execution.backend_context import BackendContext
from ttsconform.suites.execution.timing import time_first_run

UNMEASURED_CALL = NativeCall("", ((),), flops=0, nbytes=0)

type Outputs = dict[str, Array]


class SessionSettings(NamedTuple):
    """Which of the engine's graph optimizers run."""

    optimization: Optimization = "default"
    disabled_optimizers: tuple[str, ...] = ()


DEFAULT_SETTINGS = SessionSettings()
UNOPTIMIZED = SessionSettings("none")


class RunResult(NamedTuple):
    """The outputs of one run, the contract of each node, and the run's duration."""

    outputs: Outputs
    contracts: Sequence[Contract]
    seconds: float


def summarize_nodes(nodes: Sequence[onnx.NodeProto]) -> tuple[Node, ...]:
    """Return a summary of each ONNX node whose shapes and work are unknown."""
    return tuple(
        Node(node.op_type, (), f"{index}", native=UNMEASURED_CALL) for index, node in enumerate(nodes)
    )


def select_feed(index: int) -> dict[str, Source]:
    """Return the sources that make a loaded model use its feed at `index`."""
    return {FEED_INDEX_INPUT: create_given_source(np.array([index]))}


class OnnxEngine:
    """The backend of `context`, with a temporary directory through which it receives tensors."""

    def __init__(self, context: BackendContext) -> None:
        self.context = context
        self._directory = TemporaryDirectory(prefix="ttsconform-onnx-")
        self._slot_numbers = count()

    def build_workload(
        self,
        proto: onnx.ModelProto,
        data_directory: Path,
        feeds: Sequence[Feed],
        output_names: Sequence[str],
        nodes: Sequence[Node],
        settings: SessionSettings = DEFAULT_SETTINGS,
        slot: str = "",
    ) -> Workload:
        """Describe a run of `proto`. Its input files stay valid until another workload takes its `slot`."""
        slot = slot or str(next(self._slot_numbers))
        paths = tuple(
            {
                name: str(self.save_tensor(f"{slot}-{feed_index}-{index}", value))
                for index, (name, value) in enumerate(feed.items())
            }
            for feed_index, feed in enumerate(feeds)
        )
        payload = OnnxPayload(proto.SerializeToString(), str(data_directory), paths, *settings)
        inputs = {FEED_INDEX_INPUT: Spec((1,), "i32")} if len(feeds) > 1 else {}
        # A graph's outputs belong to its nodes, so the last summary claims them all.
        last_call = nodes[-1].native or UNMEASURED_CALL
        call = NativeCall(last_call.arguments, ((),) * len(output_names), last_call.flops, last_call.nbytes)
        last_node = Node(
            nodes[-1].op, (), output_names[0], extra_outputs=tuple(output_names[1:]), native=call
        )
        graph = Graph(
            inputs, {}, (*nodes[:-1], last_node), tuple(output_names), "onnx", encode_payload(payload)
        )
        return Workload(graph, select_feed(0) if inputs else {})

    def build_model_workload(
        self,
        model: OnnxModel,
        feeds: Sequence[Feed],
        nodes: Sequence[Node],
        settings: SessionSettings = DEFAULT_SETTINGS,
        report_names: Sequence[str] = (),
    ) -> Workload:
        """Describe a run of the whole `model`, whose work `nodes` summarizes."""
        output_names = [*model.output_names, *report_names]
        return self.build_workload(model.proto, model.data_directory, feeds, output_names, nodes, settings)

    def save_tensor(self, file_stem: str, value: Array) -> Path:
        """Write `value` to the temporary directory."""
        path = Path(self._directory.name, f"{file_stem}.npy")
        try:
            path.unlink(missing_ok=True)  # ext4 flushes a file that is truncated and written again
            np.save(path, value)
        except OSError as error:  # a full disk is not an engine failure
            raise WorkerFailure("not-run", f"cannot write to the temporary directory: {error}") from None
        return path

    def run_workload(self, workload: Workload) -> RunResult:
        """Load `workload`, run it once and read its outputs."""
        timing = time_first_run(self.context, workload)
        return RunResult(self.context.supervisor.read(), timing.contracts, timing.cold_seconds)

    def run_segment(self, model: OnnxModel, segment: Segment, output_names: Sequence[str]) -> RunResult:
        """Run `segment` without optimizers, and read `output_names`."""
        nodes = summarize_nodes(segment.nodes)
        workload = self.build_workload(
            segment.proto, model.data_directory, [segment.feed], output_names, nodes, UNOPTIMIZED, "segment"
        )
        return self.run_workload(workload)

    def run_unoptimized(
        self, model: OnnxModel, feed: Feed, names: Collection[str], pinned: Mapping[str, Array]
    ) -> Outputs:
        """Run `model` in segments, and return the tensors `names`.

        The consumers of each tensor in `pinned` read the given value, while its producer still runs.
        """
        pinned_feed = {name + PINNED_SUFFIX: value for name, value in pinned.items()}
        cursor = SegmentCursor(pin_tensors(model, pinned), {**feed, **pinned_feed}, names)
        while not cursor.is_finished:
            segment = cursor.plan_segment()
            stop = cursor.index + len(segment.nodes)
            needed_names = [name for name in segment.output_names if cursor.is_needed(name, stop)]
            outputs = self.run_segment(model, segment, needed_names).outputs if needed_names else {}
            for _ in segment.nodes:
                cursor.advance(outputs)
        return {name: cursor.get_value(name) for name in names}
