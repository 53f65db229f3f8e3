"""The tiers, which set how many cases are generated and how large they get."""

from dataclasses import dataclass
from typing import get_args

from ttsconform.fixtures.ops.graph import WeightType


@dataclass(frozen=True)
class Tier:
    """The settings of one tier."""

    level: int
    weight_types: tuple[WeightType, ...]
    true_width_stage_types: tuple[WeightType, ...]  # the weight types of whole stages at true widths
    sweeps_every_signature: bool  # otherwise only the heaviest node of each op gets a length sweep
    op_point_count: int  # the maximum points in an op's length sweep
    stage_point_counts: dict[str, int]  # the same for each stage; a stage that is not listed gets no sweep
    max_point_seconds: float  # a passing sweep stops before a point that would take longer

    def select_value[T](self, smoke: T, standard: T, full: T) -> T:
        """Return the argument that is named after this tier."""
        return (smoke, standard, full)[self.level]


ALL_WEIGHT_TYPES: tuple[WeightType, ...] = get_args(WeightType)
TIERS = {
    "smoke": Tier(
        level=0,
        weight_types=("f32", "f16", "q8_0"),
        true_width_stage_types=("f32",),
        sweeps_every_signature=False,
        op_point_count=7,
        stage_point_counts={"talker_step": 1},
        max_point_seconds=0.04,
    ),
    "standard": Tier(
        level=1,
        weight_types=("f32", "f16", "q8_0"),
        true_width_stage_types=("f32",),
        sweeps_every_signature=False,
        op_point_count=7,
        stage_point_counts={"talker_step": 1, "vocoder": 5},
        max_point_seconds=0.1,
    ),
    "full": Tier(
        level=2,
        weight_types=ALL_WEIGHT_TYPES,
        true_width_stage_types=ALL_WEIGHT_TYPES,
        sweeps_every_signature=True,
        op_point_count=9,
        stage_point_counts={"prefill": 4, "talker_step": 3, "code_predictor": 1, "vocoder": 7},
        max_point_seconds=2.0,
    ),
}
