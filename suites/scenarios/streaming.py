"""Runs the vocoder in chunks with left context, as the reference streams, and at new lengths."""

from collections.abc import Iterator, Sequence
from functools import partial

from msgspec.structs import replace

from ttsconform.fixtures.ops.graph import Graph, Node
from ttsconform.fixtures.ops.sources import create_given_source, load_values
from ttsconform.suites.cases.tiers import Tier
from ttsconform.suites.cases.workload import Workload
from ttsconform.suites.execution.scenario_session import ScenarioCase, ScenarioSession
from ttsconform.suites.scenarios.recorded_stage import RecordedStage

SHORT_CHUNK_FRAME_COUNT = 4
LONG_CHUNK_FRAME_COUNT = 300
CONTEXT_FRAME_COUNT = 25
BOUNDARY_SAMPLE_COUNT = 64
# In the narrow model, the last of these produces more than 65,535 samples.
NEW_LENGTH_FRAME_COUNTS = (1, 2, 18, 35, 59, 73, 92, 301, 1366)


def generate_cases(vocoder: RecordedStage, tier: Tier) -> Iterator[ScenarioCase]:
    """Yield `chunks-4`, `chunks-300` (in the full tier) and `new-lengths`."""
    build_short_chunks = partial(
        _build_chunk_workloads,
        vocoder,
        total_frame_count=tier.select_value(12, 20, 150),
        chunk_frame_count=SHORT_CHUNK_FRAME_COUNT,
        # Each chunk has a new shape until the context is full, so the faster tiers use a shorter context.
        context_frame_count=tier.select_value(4, 8, CONTEXT_FRAME_COUNT),
    )
    yield vocoder.create_stage_case("chunks-4", build_short_chunks, _stream_chunks)
    if tier.select_value(False, False, True):
        build_long_chunks = partial(
            _build_chunk_workloads,
            vocoder,
            total_frame_count=2 * LONG_CHUNK_FRAME_COUNT + 1,
            chunk_frame_count=LONG_CHUNK_FRAME_COUNT,
            context_frame_count=CONTEXT_FRAME_COUNT,
        )
        yield vocoder.create_stage_case("chunks-300", build_long_chunks, _stream_chunks)
    frame_counts = NEW_LENGTH_FRAME_COUNTS[: tier.select_value(2, 4, len(NEW_LENGTH_FRAME_COUNTS))]
    build_lengths = partial(_build_length_workloads, vocoder, frame_counts)
    yield vocoder.create_stage_case("new-lengths", build_lengths, _time_each_length, length_unit="frames")


def _build_chunk_workloads(
    vocoder: RecordedStage, *, total_frame_count: int, chunk_frame_count: int, context_frame_count: int
) -> list[Workload]:
    utterance = vocoder.create_workload(vocoder.resize_graph(total_frame_count))
    frames_by_input = {
        name: load_values(utterance.sources[name], spec)
        for name, spec in utterance.graph.inputs.items()
        if name not in vocoder.position_inputs
    }
    workloads = []
    for start in range(0, total_frame_count, chunk_frame_count):
        context_start = max(0, start - context_frame_count)
        stop = min(start + chunk_frame_count, total_frame_count)
        context_sample_count = (start - context_start) * vocoder.golden.manifest.frame_samples
        graph = _trim_context(vocoder.resize_graph(stop - context_start), context_sample_count)
        inputs = {
            name: create_given_source(frames[context_start:stop]) for name, frames in frames_by_input.items()
        }
        label = f"in the chunk of frames {start} to {stop - 1}"
        workloads.append(vocoder.create_workload(graph, inputs, label=label))
    return workloads


def _trim_context(graph: Graph, context_sample_count: int) -> Graph:
    """Return `graph` with the context's samples dropped on the device.

    The samples at each end of the chunk are extra outputs, so that they are checked separately.
    """
    (audio_name,) = graph.outputs
    output_ranges = {
        audio_name: (context_sample_count, 0),
        "after-the-seam": (context_sample_count, context_sample_count + BOUNDARY_SAMPLE_COUNT),
        "before-the-seam": (-BOUNDARY_SAMPLE_COUNT, 0),
    }
    untrimmed_node = replace(graph.nodes[-1], output=f"{audio_name}.whole")
    samples_name = f"{audio_name}.samples"
    nodes = [*graph.nodes[:-1], untrimmed_node, Node("transpose", (untrimmed_node.output,), samples_name)]
    for name, (start, stop) in output_ranges.items():
        nodes.append(Node("slice", (samples_name,), f"{name}.cut", {"start": start, "stop": stop}))
        nodes.append(Node("transpose", (f"{name}.cut",), name))
    return Graph(graph.inputs, graph.weights, tuple(nodes), tuple(output_ranges))


def _stream_chunks(session: ScenarioSession, workloads: Sequence[Workload]) -> None:
    """Run the chunks in order. Consecutive chunks of one shape share a program, as in a server."""
    loaded_graph = None
    for workload in workloads:
        if workload.graph == loaded_graph:
            session.current_workload = workload
            outputs = session.run_again({name: workload.sources[name] for name in workload.graph.inputs})
        else:
            outputs = session.load_and_run(workload)
            loaded_graph = workload.graph
        session.check_outputs(outputs, workload.label, workload)


def _build_length_workloads(vocoder: RecordedStage, frame_counts: Sequence[int]) -> list[Workload]:
    return [
        vocoder.create_workload(vocoder.resize_graph(frame_count), length=frame_count)
        for frame_count in frame_counts
    ]


def _time_each_length(session: ScenarioSession, workloads: Sequence[Workload]) -> None:
    for workload in workloads:
        outputs = session.load_and_run(workload)
        session.time_loaded_workload()
        session.check_outputs(outputs, "")
