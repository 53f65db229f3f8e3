"""The graphs that the Vulkan benchmarks time, at true widths, on seeded tensors."""

from collections.abc import Callable, Iterable
from functools import cache, partial

from ttsconform.fixtures.models.registry import load_reference
from ttsconform.fixtures.ops.graph import Graph, Node, Spec
from ttsconform.fixtures.ops.seeding import create_seeded_sources
from ttsconform.fixtures.ops.sources import LazyWeights, materialize_tensor
from ttsconform.golden.format import GraphTemplate
from ttsconform.golden.store import goldens_for
from ttsconform.runners.protocol import Program, Runner

SMALL_MODEL = "qwen3-tts-0.6b"
LARGE_MODEL = "qwen3-tts-1.7b"
COPY_CASE = "scale of 512 MB"
MATMUL_CASE = "matmul of 4,096 cubed"
# The input channels, output channels, taps and stride of each transposed convolution of the Fish S2 codec.
FISH_LAYERS = ((1536, 768, 16, 8), (768, 384, 16, 8), (384, 192, 8, 4), (192, 96, 4, 2))


@cache
def _load_templates(model_name: str) -> dict[str, GraphTemplate]:
    if model_name != LARGE_MODEL:
        manifest = goldens_for("smoke", [model_name])[0].manifest
        return {template.stage: template for template in manifest.templates}
    from ttsconform.golden.recording.capture import build_graph_template  # needs PyTorch

    templates = map(build_graph_template, load_reference(model_name).length_sweeps)
    return {template.stage: template for template in templates}


def _build_stage_graph(model_name: str, stage: str, length: int = 0) -> Graph:
    return _load_templates(model_name)[stage].build_graph(length)


def _merge_graphs(graphs: Iterable[Graph]) -> Graph:
    merged = Graph({}, {}, (), ())
    for graph in graphs:
        merged = Graph(
            inputs=merged.inputs | graph.inputs,
            weights=merged.weights | graph.weights,
            nodes=merged.nodes + graph.nodes,
            outputs=merged.outputs + graph.outputs,
        )
    return merged


def _build_upsampling_graph(frame_count: int) -> Graph:
    graph = _build_stage_graph(SMALL_MODEL, "vocoder", frame_count)
    upsampling_nodes = [node for node in graph.nodes if node.schema.is_upsampling]
    return _merge_graphs(graph.extract_node(node) for node in upsampling_nodes[-4:])


def _build_node_graph(
    op: str, x_shape: tuple[int, ...], weight_shape: tuple[int, ...] = (), name: str = "y", **attrs: float
) -> Graph:
    inputs = {f"{name}.x": Spec(x_shape)}
    weights = {f"{name}.weight": Spec(weight_shape)} if weight_shape else {}
    node = Node(op, (*inputs, *weights), name, attrs)
    return Graph(inputs, weights, (node,), (name,))


def _build_fish_graph(length: int) -> Graph:
    layers = []
    for input_count, output_count, tap_count, stride in FISH_LAYERS:
        x_shape = (input_count, length)
        weight_shape = (input_count, output_count, tap_count)
        attrs = {"stride": stride, "groups": 1, "trim_left": 0, "trim_right": tap_count - stride}
        layers.append(
            _build_node_graph("conv_transpose1d", x_shape, weight_shape, str(output_count), **attrs)
        )
        length *= stride
    return _merge_graphs(layers)


CASES: dict[str, Callable[[], Graph]] = {
    COPY_CASE: partial(_build_node_graph, "scale", (128, 2**20), factor=0.5),
    MATMUL_CASE: partial(_build_node_graph, "linear", (4096, 4096), (4096, 4096)),
    "transposed convolutions, 7 frames": partial(_build_upsampling_graph, 7),
    "transposed convolutions, 59 frames": partial(_build_upsampling_graph, 59),
    "vocoder, 7 frames": partial(_build_stage_graph, SMALL_MODEL, "vocoder", 7),
    "vocoder, 59 frames": partial(_build_stage_graph, SMALL_MODEL, "vocoder", 59),
    "vocoder, 300 frames": partial(_build_stage_graph, SMALL_MODEL, "vocoder", 300),
    "talker step, 0.6B": partial(_build_stage_graph, SMALL_MODEL, "talker_step", 128),
    "code predictor, 0.6B": partial(_build_stage_graph, SMALL_MODEL, "code_predictor"),
    "prefill, 10 rows": partial(_build_stage_graph, SMALL_MODEL, "prefill", 10),
    "prefill, 512 rows": partial(_build_stage_graph, SMALL_MODEL, "prefill", 512),
    "talker step, 1.7B": partial(_build_stage_graph, LARGE_MODEL, "talker_step", 128),
    "code predictor, 1.7B": partial(_build_stage_graph, LARGE_MODEL, "code_predictor"),
    "untuned: vocoder, one frame": partial(_build_stage_graph, SMALL_MODEL, "vocoder", 1),
    "untuned: vocoder, 37 frames": partial(_build_stage_graph, SMALL_MODEL, "vocoder", 37),
    "untuned: prefill, 333 rows": partial(_build_stage_graph, SMALL_MODEL, "prefill", 333),
    "untuned: Piper, 861 frames": partial(_build_stage_graph, "piper", "vocoder", 861),
    "untuned: Fish transposed convolutions, 101 frames": partial(_build_fish_graph, 4 * 101),
}


def load_seeded_program(runner: Runner, graph: Graph) -> Program:
    """Load `graph` on `runner`, with seeded weights and inputs."""
    sources = create_seeded_sources(graph)
    program = runner.load(graph, LazyWeights(graph, sources))
    for name, spec in graph.inputs.items():
        program.write(name, materialize_tensor(sources[name], spec))
    return program


def run_program(program: Program) -> None:
    """Run `program` once, without a node callback."""
    program.run(lambda node_index: None)
