"""Runs a decoder in steps, feeding its own cache back, and compares with the oracle on all rows at once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from math import ceil
from typing import cast

import numpy as np

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.graph import Spec, WeightType
from ttsconform.fixtures.ops.precision import FORMATS, Contract
from ttsconform.fixtures.ops.sources import Seeded, create_given_source, load_values
from ttsconform.suites.cases.workload import Workload
from ttsconform.suites.checks.expected_values import get_exact_outputs
from ttsconform.suites.execution.scenario_session import Outputs, ScenarioCase, ScenarioSession
from ttsconform.suites.scenarios.recorded_stage import RecordedStage
from ttsconform.suites.scenarios.token_agreement import report_token_agreement

# Large but finite. Not NaN: engines may mask by addition, and leave clearing the cache to their callers.
UNUSED_ROW_SOURCE = Seeded(7, spread=100.0)
PROMPT_ROW_COUNT = 10


@dataclass(frozen=True)
class DecodingSchedule:
    """How the input rows are divided into runs, and how the cache grows."""

    label: str
    step_row_counts: tuple[int, ...]
    bucket_row_count: int  # the cache's capacity is always a multiple of this

    def get_cache_capacity(self, row_count: int) -> int:
        """Return the capacity of the cache when it must hold `row_count` rows."""
        return ceil(row_count / self.bucket_row_count) * self.bucket_row_count


STEP_BY_STEP = DecodingSchedule(
    label="step by step in a static cache with garbage in its unused rows",
    step_row_counts=(1,) * 12,
    bucket_row_count=32,
)
SCHEDULES = {
    "step-by-step": STEP_BY_STEP,
    "prefix-reuse": DecodingSchedule(
        label="as a cached prefix and a suffix", step_row_counts=(PROMPT_ROW_COUNT, 7), bucket_row_count=32
    ),
    "growing-cache": DecodingSchedule(
        label="in a cache that grows by a row a step",
        step_row_counts=(PROMPT_ROW_COUNT, 1, 1),
        bucket_row_count=1,
    ),
    "bucketed-cache": DecodingSchedule(
        label="in a cache that grows by 16 rows", step_row_counts=(15, 1, 1, 1), bucket_row_count=16
    ),
}


def generate_cases(decoder: RecordedStage) -> Iterator[ScenarioCase]:
    """Yield a case for each schedule, and a step-by-step case for each runner mode that affects decoding."""
    for scenario_name, schedule in SCHEDULES.items():
        yield _create_case(decoder, scenario_name, schedule)
    for mode in ("f16-cache", "graph-replay"):
        yield _create_case(decoder, mode, STEP_BY_STEP, mode=mode)


def create_generation_case(decoder: RecordedStage, frame_count: int, weight_type: WeightType) -> ScenarioCase:
    """Create the `generation` case: a prompt followed by `frame_count` teacher-forced steps."""
    schedule = DecodingSchedule(
        label=f"over {frame_count} teacher-forced frames",
        step_row_counts=(PROMPT_ROW_COUNT, *[1] * frame_count),
        bucket_row_count=PROMPT_ROW_COUNT + frame_count,
    )
    return _create_case(decoder, "generation", schedule, weight_type=weight_type)


def _create_case(
    decoder: RecordedStage,
    scenario_name: str,
    schedule: DecodingSchedule,
    *,
    weight_type: WeightType = "f32",
    mode: str = "",
) -> ScenarioCase:
    def build_workloads() -> list[Workload]:
        graph = decoder.resize_graph(sum(schedule.step_row_counts)).with_weight_type(weight_type)
        return [decoder.create_workload(graph)]

    script = partial(_decode_incrementally, decoder, schedule)
    return decoder.create_stage_case(
        scenario_name, build_workloads, script, weight_type=weight_type, mode=mode
    )


def _decode_incrementally(
    decoder: RecordedStage,
    schedule: DecodingSchedule,
    session: ScenarioSession,
    workloads: Sequence[Workload],
) -> None:
    (full_workload,) = workloads
    full_graph = full_workload.graph
    cached_rows = {
        name: np.empty((0, full_graph.inputs[name].shape[1]), np.float32) for name in decoder.updated_caches
    }
    step_outputs: list[Outputs] = []
    graph_contracts: set[tuple[Contract, ...]] = set()
    loaded_size = None
    for start, stop in pairwise(accumulate(schedule.step_row_counts, initial=0)):
        row_count = stop - start
        cache_capacity = schedule.get_cache_capacity(stop)
        arrays = decoder.select_input_rows(full_workload, np.arange(start, stop))
        for name, rows in cached_rows.items():
            arrays[name] = _pad_cache(rows, cache_capacity)
        inputs = {name: create_given_source(array) for name, array in arrays.items()}
        if loaded_size == (row_count, cache_capacity):
            outputs = session.run_again(inputs)
        else:
            loaded_size = (row_count, cache_capacity)
            graph = decoder.resize_graph(row_count, cache_capacity).with_weight_type(
                cast(WeightType, session.case.weight_type)
            )
            outputs = session.load_and_run(decoder.create_workload(decoder.add_cache_outputs(graph), inputs))
            graph_contracts.add(tuple(session.loaded_timing.contracts))
        cached_rows = {name: outputs[output][:stop] for name, output in decoder.updated_caches.items()}
        step_outputs.append({name: outputs[name] for name in full_graph.outputs})

    actual = {name: np.concatenate([step[name] for step in step_outputs]) for name in full_graph.outputs}
    report_token_agreement(session, "position", [actual], [get_exact_outputs(full_workload)])
    # An engine may use one precision for many rows and another for one, and the cache propagates the
    # error of either. So each node gets the least precise contract that it had in any step.
    contracts = [
        max(node_contracts, key=_get_imprecision_key) for node_contracts in zip(*graph_contracts, strict=True)
    ]
    session.check_outputs(actual, schedule.label, full_workload, contracts)


def _pad_cache(rows: Array, cache_capacity: int) -> Array:
    row_count, width = rows.shape
    unused_rows = load_values(UNUSED_ROW_SOURCE, Spec((cache_capacity - row_count, width)))
    return np.concatenate([rows, unused_rows])


def _get_imprecision_key(contract: Contract) -> tuple[float, ...]:
    return FORMATS[contract.accumulator].roundoff, contract.int8_block, FORMATS[contract.operand].roundoff
