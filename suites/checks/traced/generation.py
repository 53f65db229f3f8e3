"""Checks a traced generation of Qwen3-TTS: the prefill, every step, every predictor pass and the vocoder.

The reference is teacher-forced with the engine's own tokens and codes, so all positions of a layer are
checked at once.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ttsconform.fixtures.errors import InputError
from ttsconform.fixtures.models.qwen3_tts.config import Qwen3TtsConfig
from ttsconform.fixtures.models.qwen3_tts.pipeline import MAX_FRAME_COUNT, MAX_TOKEN_COUNT
from ttsconform.fixtures.models.qwen3_tts.prompt import Prompt
from ttsconform.fixtures.models.qwen3_tts.stage_graphs import StageGraphs, trace_stage_graphs
from ttsconform.fixtures.models.weights import Weights
from ttsconform.fixtures.ops.encoding import Array
from ttsconform.suites.checks.traced.codes import UNKNOWN_CODE, compute_code_rank, recover_codes
from ttsconform.suites.checks.traced.graph_check import FIRST_PASS_SUFFIX, GraphChecker, NodeCheck, Segment
from ttsconform.suites.checks.traced.prompt import decode_prompt_rows, rebuild_prompt
from ttsconform.suites.checks.traced.row_search import Rows
from ttsconform.suites.checks.traced.tensors import Lookup, TracedTensor, list_lookups
from ttsconform.suites.checks.traced.weights import EngineWeight, check_conversion

TEXT_EMBEDDING = "talker.model.text_embedding"
PREDICTOR = "talker.code_predictor"


def find_prompt_tensor(trace: Sequence[TracedTensor]) -> TracedTensor | None:
    """Return the input of the first RMS norm, which in a generation is the talker's prompt."""
    return next((tensor.sources[0] for tensor in trace if tensor.op == "RMS_NORM"), None)


@dataclass(kw_only=True)
class GenerationChecker:
    """Checks `trace` against the reference of `config` and `weights`, passing each result to `report`."""

    trace: Sequence[TracedTensor]
    config: Qwen3TtsConfig
    weights: Weights
    top_k: int
    report: Callable[[NodeCheck], None]

    def check_stages(self, stage_names: Collection[str]) -> dict[str, str]:
        """Check `stage_names`, and return the reason for each stage that could not be checked in full."""
        if len(self.codes) > MAX_FRAME_COUNT or len(self._text_ids) > MAX_TOKEN_COUNT:
            raise InputError(
                f"the engine generated {len(self.codes)} frames from {len(self._text_ids)} distinct tokens; "
                f"the limits are {MAX_FRAME_COUNT} and {MAX_TOKEN_COUNT}"
            )
        gaps: dict[str, str] = {}
        if set(stage_names) - {"vocoder"}:
            hidden = self._check_talker(gaps)
            frame_count = min(len(hidden.values), len(self.codes))
            if frame_count and "code_predictor" in stage_names:
                self._check_code_predictor(hidden.select(slice(frame_count)))
            if not frame_count or frame_count < len(self.codes):
                gaps["code_predictor"] = f"its input is known for {frame_count} of {len(self.codes)} frames"
        if "vocoder" in stage_names:
            self._check_vocoder(gaps)
        return {stage: reason for stage, reason in gaps.items() if stage in stage_names}

    @cached_property
    def codes(self) -> Array:
        """The engine's codes, as [frames, codebooks]."""
        return recover_codes(
            self._frame_starts,
            [self._list_table_lookups(table) for table in self._code_tables.values()],
            [self._list_table_lookups(table) for table in self._codebooks.values()],
        )

    @cached_property
    def _checker(self) -> GraphChecker:
        return GraphChecker(self.trace, self.report)

    @cached_property
    def _lookups(self) -> list[Lookup]:
        return list_lookups(self.trace)

    @cached_property
    def _text_lookups(self) -> list[Lookup]:
        shape = (self.config.talker.text_vocab_size, self.config.talker.text_hidden_size)
        return [lookup for lookup in self._lookups if lookup.table.shape[-2:] == shape]

    @cached_property
    def _text_ids(self) -> list[int]:
        return sorted({text_id for lookup in self._text_lookups for text_id in lookup.ids})

    @cached_property
    def _graphs(self) -> StageGraphs:
        return trace_stage_graphs(self.config, self.weights, self._text_ids or [0])

    @cached_property
    def _code_tables(self) -> dict[str, EngineWeight]:
        return self._load_tables(self._graphs.code_tables)

    @cached_property
    def _codebooks(self) -> dict[str, EngineWeight]:
        return self._load_tables(self._graphs.codebooks)

    @cached_property
    def _frame_starts(self) -> list[int]:
        search = self._checker.weight_search
        head = search.load_weight(self._graphs.prefill.values["talker.codec_head.weight"])
        return [consumer.index for consumer in search.list_consumers(head)]

    def _load_tables(self, tables: Mapping[str, Array]) -> dict[str, EngineWeight]:
        return {name: self._checker.weight_search.load_weight(table) for name, table in tables.items()}

    def _list_table_lookups(self, table: EngineWeight) -> list[Lookup]:
        return [lookup for lookup in self._lookups if lookup.table in table.leaves]

    def _check_talker(self, gaps: dict[str, str]) -> Rows:
        """Check the prefill and the steps, and return the hidden state of each frame."""
        prompt_tensor = find_prompt_tensor(self.trace)
        width = self.config.talker.hidden_size
        gaps["talker_step"] = "it depends on the prefill"
        if not self._text_lookups or not prompt_tensor or prompt_tensor.shape[-1] != width:
            gaps["prefill"] = f"the trace has no lookup in the text embedding, or no prompt of width {width}"
            return Rows(np.empty(0), np.empty(0))
        text_rows = self._check_text_projection()
        if not len(text_rows.values):
            return text_rows
        prompt = self._recover_prompt(prompt_tensor, text_rows)
        prompt_rows = self._check_prompt(prompt, text_rows, prompt_tensor)
        if not len(prompt_rows.values):
            return prompt_rows
        step_rows = self._check_step_inputs(prompt, text_rows)

        row_count = len(prompt_rows.values)
        inputs = {"talker.prompt": Rows(*map(np.concatenate, zip(prompt_rows, step_rows, strict=True)))}
        segments = [Segment("prefill", "row {}".format), Segment("talker_step", "step {}".format, row_count)]
        hidden = self._checker.check_subgraph(self._graphs.prefill, inputs, "talker.model.norm", segments)
        hidden = hidden.select(slice(row_count - 1, None))
        segments = [Segment("prefill", lambda _: "the last row"), segments[1]._replace(start=1)]
        logits = self._checker.check_subgraph(
            self._graphs.prefill, {"talker.last_hidden": hidden}, "talker.codec_head", segments
        )
        self._check_first_codes(logits.values)
        if len(logits.values):
            gaps["talker_step"] = "the engine ran no step: generate at least 2 frames"
            if len(self._frame_starts) > 1:
                del gaps["talker_step"]
        return hidden

    def _check_text_projection(self) -> Rows:
        """Return the projected embedding of each of `_text_ids`."""
        rows_by_id = {
            text_id: (row, lookup.output.index)
            for lookup in reversed(self._text_lookups)
            for text_id, row in zip(
                lookup.ids, lookup.output.load_values().reshape(len(lookup.ids), -1), strict=True
            )
        }
        rows = Rows(*map(np.array, zip(*(rows_by_id[text_id] for text_id in self._text_ids), strict=True)))
        type_name = self._text_lookups[0].table.type_name
        run = self._graphs.prefill
        problem = check_conversion(rows.values, run.values[f"{TEXT_EMBEDDING}.weight"], type_name)
        check = NodeCheck(
            stage="prefill",
            name=TEXT_EMBEDDING,
            op="embedding",
            problem=problem and f"the weight {TEXT_EMBEDDING}.weight was converted wrongly: {problem}",
            diagnosis=problem and "or the engine has other weights than the reference (see --checkpoint)",
            weight_type=type_name,
        )
        self.report(check)
        if problem:
            return rows.select(slice(0))
        segments = [Segment("prefill", lambda row: f"the row of token {self._text_ids[row]}")]
        return self._checker.check_subgraph(
            run, {TEXT_EMBEDDING: rows}, "talker.text_projection.linear_fc2", segments
        )

    def _recover_prompt(self, prompt_tensor: TracedTensor, text_rows: Rows) -> Prompt:
        rows = prompt_tensor.load_values().reshape(-1, prompt_tensor.shape[-1])
        codec_table = next(iter(self._code_tables.values()))
        text_indices, codec_ids = decode_prompt_rows(rows, text_rows.values, codec_table.values)
        looked_up_ids = [text_id for lookup in self._text_lookups for text_id in lookup.ids]
        return rebuild_prompt(
            self.config, [self._text_ids[index] for index in text_indices], codec_ids, looked_up_ids
        )

    def _select_text_rows(self, text_rows: Rows, text_ids: Sequence[int]) -> Array:
        """Return the rows of `text_ids`. A token that the engine never embedded gets zeros, and so fails."""
        rows_by_id = dict(zip(self._text_ids, text_rows.values, strict=True))
        return np.array([rows_by_id.get(text_id, 0 * text_rows.values[0]) for text_id in text_ids])

    def _check_prompt(self, prompt: Prompt, text_rows: Rows, prompt_tensor: TracedTensor) -> Rows:
        text_track = self._select_text_rows(text_rows, prompt.text_ids)
        name, table = next(iter(self._code_tables.items()))
        codec_track = np.zeros_like(text_track)
        codec_track[-len(prompt.codec_ids) :] = table.values[prompt.codec_ids]
        start_indices = np.full(len(text_track), prompt_tensor.index)
        segments = [Segment("prefill", "row {}".format)]
        return self._checker.check_sum(
            "talker.prompt", [text_track, codec_track], start_indices, {name: table}, segments, prompt_tensor
        )

    def _check_step_inputs(self, prompt: Prompt, text_rows: Rows) -> Rows:
        step_count = min(len(self._frame_starts) - 1, len(self.codes))
        if step_count < 1:
            return text_rows.select(slice(0))
        text_ids = prompt.trailing_text_ids + [self.config.model.tts_pad_token_id] * step_count
        terms = [self._select_text_rows(text_rows, text_ids[:step_count])]
        terms += _look_up_codes(self._code_tables, self.codes[:step_count])
        start_indices = np.array(self._frame_starts[:step_count])
        segments = [Segment("talker_step", "step {}".format)]
        return self._checker.check_sum("talker.tracks", terms, start_indices, self._code_tables, segments)

    def _check_first_codes(self, logits: Array) -> None:
        """Check each frame's first code. Control tokens are suppressed, and repeats may be penalized."""
        first_codes = self.codes[: len(logits), 0].tolist()
        ranks = {
            f"frame {frame}": compute_code_rank(
                logits[frame, : self.config.vocoder.codebook_size], code, first_codes[:frame]
            )
            for frame, code in enumerate(first_codes)
            if code != UNKNOWN_CODE
        }
        self._report_ranks("prefill", "talker.sampling", dict(list(ranks.items())[:1]))
        self._report_ranks("talker_step", "talker.sampling", dict(list(ranks.items())[1:]))

    def _check_code_predictor(self, hidden: Rows) -> None:
        """Check all passes of each frame as one sequence: the talker's `hidden` state, and 15 codes."""
        frame_count = len(hidden.values)
        group_count = self.config.talker.num_code_groups
        tables = dict(list(self._code_tables.items())[:-1])
        sequences = np.stack([hidden.values, *_look_up_codes(tables, self.codes[:frame_count])], axis=1)
        start_indices = np.repeat(hidden.trace_indices, group_count)
        segments = [
            Segment(
                "code_predictor",
                lambda row: f"frame {row // group_count}, pass {max(0, row % group_count - 1)}",
            )
        ]
        terms = [sequences.reshape(frame_count * group_count, -1)]
        rows = self._checker.check_sum(f"{PREDICTOR}.prompt", terms, start_indices, tables, segments)
        if len(rows.values):
            # The engine reads the hidden state again in the first pass, with the first code.
            rows.trace_indices[::group_count] = rows.trace_indices[1::group_count]
        run = self._graphs.code_predictor
        inputs = {f"{PREDICTOR}.prompt{FIRST_PASS_SUFFIX}": rows}
        rows = self._checker.check_subgraph(
            run, inputs, f"{PREDICTOR}.model.norm{FIRST_PASS_SUFFIX}", segments, group_count
        )
        ranks = {}
        heads = [node for node in run.graph.nodes if node.output in run.graph.outputs]
        for group, head in enumerate(heads, start=1):
            inputs = {head.inputs[0]: rows.select(slice(group, None, group_count))}
            logits = self._checker.check_subgraph(
                run, inputs, head.output, [Segment("code_predictor", "frame {}".format)]
            )
            if not len(logits.values):
                return
            for frame, code in enumerate(self.codes[:frame_count, group]):
                if code != UNKNOWN_CODE:
                    ranks[f"frame {frame}, codebook {group}"] = compute_code_rank(logits.values[frame], code)
        self._report_ranks("code_predictor", f"{PREDICTOR}.sampling", ranks)

    def _report_ranks(self, stage: str, name: str, ranks: Mapping[str, int]) -> None:
        if not ranks:
            return
        locations = [location for location, rank in ranks.items() if rank > self.top_k]
        problem = ""
        if locations:
            problem = (
                f"{len(locations)} of {len(ranks)} sampled codes are outside the top {self.top_k} "
                f"of their logits (--top-k); that of {locations[0]} has rank {ranks[locations[0]]}"
            )
        self.report(NodeCheck(stage=stage, name=name, op="sampling", problem=problem))

    def _check_vocoder(self, gaps: dict[str, str]) -> None:
        if not len(self.codes):
            gaps["vocoder"] = "the trace has no lookup in a codebook, so the codes are unknown"
            return
        codebooks = list(self._codebooks.items())
        lookups = [lookup for _, table in codebooks for lookup in self._list_table_lookups(table)]
        if not lookups:
            gaps["vocoder"] = "the engine looked up no code in the reference's codebooks"
            return
        start_indices = np.full(len(self.codes), min(lookup.output.index for lookup in lookups))
        terms = _look_up_codes(self._codebooks, self.codes)
        run = self._graphs.vocoder
        sum_names = [node.inputs[0] for node in run.graph.nodes if node.op == "transpose"][:2]
        segments = [Segment("vocoder", "time step {}".format)]
        inputs = {
            name: self._checker.check_sum(
                name, terms[groups], start_indices, dict(codebooks[groups]), segments
            )
            for name, groups in zip(sum_names, (slice(1), slice(1, None)), strict=True)
        }
        self._checker.check_subgraph(run, inputs, run.graph.outputs[0], segments)


def _look_up_codes(tables: Mapping[str, EngineWeight], codes: Array) -> list[Array]:
    """Return each table's rows for its column of `codes`."""
    return [
        np.take(table.values, codes[:, group], axis=0, mode="clip")
        for group, table in enumerate(tables.values())
    ]
