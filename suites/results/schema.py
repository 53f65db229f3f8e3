"""The schema of `results.json`. `field(name=...)` gives a JSON key that differs from its attribute."""

from typing import Literal, get_args

from msgspec import Struct, field

FORMAT_VERSION = 1

# In descending order of severity.
Verdict = Literal[
    "crash",
    "device-lost",
    "hang",
    "wrong",
    "would-hang",
    "leak",
    "fallback",
    "slow",
    "noisy",
    "unsupported",
    "too-large",
    "not-run",
    "pass",
]
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)
FAILING_VERDICTS: tuple[Verdict, ...] = (
    "crash",
    "device-lost",
    "hang",
    "wrong",
    "would-hang",
    "leak",
    "fallback",
    "slow",
)
SKIP_VERDICTS: tuple[Verdict, ...] = ("unsupported", "too-large", "not-run")  # no value was checked


class Accuracy(Struct, omit_defaults=True):
    """The errors of one output, as ratios of error to bound.

    A ratio over 1 is `wrong`. 1e30 encodes NaN, infinity or a shape mismatch.
    """

    worst: float  # the maximum error ratio of one element
    rms: float  # the root mean square of the errors, divided by its bound
    checked_count: int = field(name="checked")  # elements compared
    mismatch_count: int = field(default=0, name="bad")  # elements outside their bound
    shape: tuple[int, ...] = ()  # of the output that `map` covers
    map: list[list[float]] = []  # when wrong: the maximum error ratio in each cell of a grid over that output


class SweepPoint(Struct, omit_defaults=True):
    """The timings at one length of a length sweep."""

    length: int
    state: Literal["measured", "predicted", "not-reached"]  # "predicted": extrapolated, as unsafe to run
    time_ms: float | None = None
    cold_ms: float | None = None
    ceiling_ms: float | None = None
    submission_ms: float | None = None  # the longest single submission to the device


class Audio(Struct):
    """The reference's and the backend's waveforms, each as base64 of little-endian f32 samples."""

    sample_rate: int
    reference: str
    backend: str


class Result(Struct, kw_only=True):
    """The verdict and the measurements of one case on one backend."""

    id: str  # model/stage/op/node name/kind/weight type, with "stage" as the op of a whole stage
    backend: str
    model: str
    stage: str
    op: str | None  # None for a whole stage
    verdict: Verdict
    expected: bool = False  # an expectation lists this case with this verdict
    time_ms: float | None = None  # the fastest warm run; for a length sweep, at its last measured point
    kind: str = "replay"  # "replay", "ladder", "probe", "length-65536" and so on
    weight_type: str = "f32"
    node_name: str = field(default="", name="place")
    shapes: str = ""
    contract: str = ""
    message: str = ""  # the measured value and its limit, or why the case did not run
    diagnosis: str = ""  # when wrong: the location of the mismatches, and the likely kind of fault
    failing_op: str | None = field(default=None, name="blamed_op")  # in a whole stage, where it is known
    expectation: str = ""  # the reason given by the expectation that matches this case
    replay: str = ""  # the command that reruns this case
    cold_ms: float | None = None
    ceiling_ms: float | None = None
    peak_bytes: int = 0  # host memory that the worker added to load and run `shapes`; 0 if unknown
    busy: bool = False  # other processes loaded the machine while this was timed
    audio_ms: float | None = None  # for a whole stage: the duration of the speech produced in `time_ms`
    frame_count: int = field(default=0, name="frames")  # the frames in `audio_ms`
    has_true_widths: bool = field(default=False, name="true_width")
    call_count: int = field(default=1, name="calls")  # for a replayed op: its calls in one run of its stage
    accuracy: Accuracy | None = None
    unit: str = ""  # of the sweep points' lengths
    sweep_points: list[SweepPoint] = field(default_factory=list, name="rungs")
    layers: list[tuple[str, float]] = []  # for a whole stage: (node name, relative error) in graph order
    audio: Audio | None = None
    output: str = ""  # the worker's last output before a crash or hang


class CalibrationFailure(Struct):
    """A hang, crash or lost device while the backend's rates were measured with `op`."""

    op: str
    verdict: Verdict
    message: str


class BackendInfo(Struct, kw_only=True):
    """The description of one backend of a run."""

    name: str
    required: bool = False
    unavailable: str = ""  # why it did not run, and how to install it
    engine: str = ""
    version: str = ""
    device: str = ""
    kind: str = ""  # "cpu" or "gpu"
    driver: str = ""
    precision: str = ""
    watchdog_s: float | None = None
    gflops: float | None = None  # the rates that its roofline used
    gbytes_per_s: float | None = None
    calibration_failures: list[CalibrationFailure] = []


class GoldenInfo(Struct):
    """The identity of one golden of a run."""

    model: str
    weights: str  # "seeded" or "trained"
    fingerprint: str
    node_counts: dict[str, int] = {}  # the nodes of each stage; 0 if the golden does not say
    real_time_stages: list[str] = []  # the stages whose times `--realtime` adds up


class Run(Struct, kw_only=True):
    """The top-level object of a results file."""

    format: int = FORMAT_VERSION
    version: str = ""  # of ttsconform
    started: str = ""  # ISO 8601, UTC
    system: str = ""  # operating system and processor family
    tier: str = ""
    goldens: list[GoldenInfo] = []
    results: list[Result]
    backends: list[BackendInfo] = []
    running: list[tuple[str, str]] = []  # (backend, case id) in progress when the file was last written
    finished: bool = False  # False if the run was killed or interrupted
    problems: list[str] = []  # failures that belong to no case, such as a missing `--require` backend
    offered_backends: list[str] = []  # all that the machine listed, selected or not
    skips_timing: bool = False  # `--no-timing`: no verdict says anything of speed
    job: str = ""  # set by `ttsconform report`: the name of the directory or file that held the run
    parts: list["Run"] = []  # in a merged file: the original runs, without their results
