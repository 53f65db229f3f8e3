"""The schema of `golden.json`. A tensor is identified by its key in the golden's safetensors files."""

from statistics import mode
from typing import Literal, cast

from msgspec import Struct, field

from ttsconform.fixtures.models.reference import StageRole
from ttsconform.fixtures.ops.graph import Graph, NativeFormat, Spec, WeightType
from ttsconform.fixtures.ops.schemas import Shape

FORMAT_VERSION = 1
NATIVE_FORMAT_VERSION = 2  # of a golden with native graphs, which a reader of format 1 must refuse

OutputKind = Literal["logits", "audio"]

# The keys `true_widths` and `stage_roles` are optional in format 1. Without them, names imply the values.
_IMPLIED_NARROW_SUFFIX = "-narrow"
_IMPLIED_STAGE_ROLES: dict[str, StageRole] = {
    "prefill": "prefill",
    "talker_step": "decode_step",
    "code_predictor": "code_predictor",
    "vocoder": "vocoder",
    "codec_encoder": "encoder",
    "speaker_encoder": "encoder",
}


class Recording(Struct, frozen=True, omit_defaults=True):
    """One run of a whole stage, or one call of an op with its actual inputs."""

    stage: str
    name: str  # for a stage, the variant, such as "streaming"; for an op, the node name
    graph: Graph
    tensors: dict[str, str]  # the key of each input and weight
    op: str | None = None  # None for a whole stage
    # For an op: the number of nodes with its signature in one run of its stage.
    call_count: int = field(default=1, name="calls")
    # The remaining fields apply to a whole stage.
    reference: dict[str, str] = {}  # the key of each output as PyTorch computed it
    oracle: dict[str, str] = {}  # the key of each output in float64
    output_kinds: dict[str, OutputKind] = field(default_factory=dict, name="meanings")
    frame_count: int = field(default=0, name="frames")  # audio frames per run; 0 for a prefill


class GraphTemplate(Struct, frozen=True, omit_defaults=True):
    """A stage's graph at true widths, without tensors and with a variable length."""

    stage: str
    unit: str  # what the length counts: "frames", "rows" or "cached rows"
    lengths: tuple[int, ...]  # the length sweep, roughly doubling; empty if the stage has a fixed size
    graph: Graph  # at `lengths[0]`
    growth: dict[str, Shape] = {}  # what one more unit of length adds to each axis of an input
    output_kinds: dict[str, OutputKind] = field(default_factory=dict, name="meanings")

    @property
    def weight_type(self) -> WeightType:
        """The most common weight type other than f32, or f32 if the template declares no other."""
        declared_types = [spec.dtype for spec in self.graph.weights.values() if spec.dtype != "f32"]
        return cast(WeightType, mode(declared_types or ["f32"]))

    def build_graph(self, length: int) -> Graph:
        """Return the graph with its inputs resized to `length` units."""
        extra_length = length - self.lengths[0] if self.lengths else 0
        inputs = dict(self.graph.inputs)
        for name, growth in self.growth.items():
            spec = inputs[name]
            shape = tuple(size + extra_length * step for size, step in zip(spec.shape, growth, strict=True))
            inputs[name] = Spec(shape, spec.dtype)
        return Graph(inputs, self.graph.weights, self.graph.nodes, self.graph.outputs)


class NativeRecording(Struct, frozen=True):
    """The summary of a user's program. Its graphs and tensors are in the golden's `native-*` files."""

    format: NativeFormat
    node_counts: dict[str, int]  # the computing nodes of each stage


class Manifest(Struct, frozen=True):
    """The content of `golden.json`."""

    format: int
    model: str
    weights: Literal["seeded", "trained", "unknown"]  # a user's own model makes no claim
    fingerprint: str  # a digest of everything that determines the content
    sample_rate: int
    frame_samples: int
    files: dict[str, str]  # the SHA-256 of each data file, by file name
    recordings: tuple[Recording, ...]
    templates: tuple[GraphTemplate, ...] = field(name="outlines")
    checksum: str = ""  # the SHA-256 of golden.json with this value empty
    # The model's declarations. Read them through `has_true_widths` and `stage_roles`.
    declared_true_widths: bool | None = field(default=None, name="true_widths")
    declared_stage_roles: dict[str, StageRole] | None = field(default=None, name="stage_roles")
    native: NativeRecording | None = None
    # For a user's model whose op recordings omit some nodes: the nodes of each stage.
    declared_node_counts: dict[str, int] | None = field(default=None, name="node_counts")

    @property
    def has_true_widths(self) -> bool:
        """Whether the tensors are as wide as the published model's, so that timings are representative."""
        if self.declared_true_widths is None:
            return not self.model.endswith(_IMPLIED_NARROW_SUFFIX)
        return self.declared_true_widths

    @property
    def stage_roles(self) -> dict[str, StageRole]:
        """The role of each stage, by stage name. A stage without a role is omitted."""
        if self.declared_stage_roles is not None:
            return self.declared_stage_roles
        stages = {recording.stage for recording in self.recordings}
        stages.update(template.stage for template in self.templates)
        return {stage: role for stage, role in _IMPLIED_STAGE_ROLES.items() if stage in stages}

    @property
    def node_counts(self) -> dict[str, int]:
        """The nodes in one run of each stage; 0 if the golden holds only some and does not count the rest."""
        if self.native:
            return self.native.node_counts
        if self.declared_node_counts is not None:
            return self.declared_node_counts
        whole_stages = [recording for recording in self.recordings if not recording.op]
        if self.recordings and not whole_stages:
            return {recording.stage: 0 for recording in self.recordings}
        counts: dict[str, int] = {}
        for recording in whole_stages:
            counts.setdefault(recording.stage, len(recording.graph.nodes))
        for template in self.templates:
            counts.setdefault(template.stage, len(template.graph.nodes))
        return counts
