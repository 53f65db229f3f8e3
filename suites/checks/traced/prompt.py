"""Recovers the engine's own tokens from its prompt, and lays them out as the reference would."""

from collections.abc import Sequence
from itertools import dropwhile, takewhile

import numpy as np
from msgspec.structs import replace

from ttsconform.fixtures.models.qwen3_tts.config import Qwen3TtsConfig
from ttsconform.fixtures.models.qwen3_tts.prompt import ROLE_ROW_COUNT, Prompt, build_prompt
from ttsconform.fixtures.models.qwen3_tts.release import get_nothink_id
from ttsconform.fixtures.models.qwen3_tts.text_tokenizer import FIRST_SPECIAL_ID
from ttsconform.fixtures.ops.encoding import Array

NO_CODEC_ID = -1
LANGUAGE_TAG_INDEX = 2


def decode_prompt_rows(rows: Array, text_rows: Array, codec_table: Array) -> tuple[list[int], list[int]]:
    """Return for each of `rows` the row of `text_rows` and the codec id whose sum is closest to it."""
    codec_rows = np.concatenate([codec_table, np.zeros_like(codec_table[:1])])
    pair_norms = np.square(text_rows).sum(axis=1)[:, None] + np.square(codec_rows).sum(axis=1)
    pair_norms += 2 * text_rows @ codec_rows.T
    text_indices = []
    codec_ids = []
    for row in rows:
        distances = pair_norms - 2 * ((text_rows @ row)[:, None] + codec_rows @ row)
        text_index, codec_id = divmod(int(distances.argmin()), len(codec_rows))
        text_indices.append(text_index)
        codec_ids.append(codec_id if codec_id < len(codec_table) else NO_CODEC_ID)
    return text_indices, codec_ids


def rebuild_prompt(
    config: Qwen3TtsConfig, text_ids: Sequence[int], codec_ids: Sequence[int], looked_up_ids: Sequence[int]
) -> Prompt:
    """Return the reference's prompt for the instruction, language, speaker and text of a decoded prompt.

    `looked_up_ids` are all text ids that the engine embedded, in order: a streaming prompt holds only one.
    """
    talker = config.talker
    text_only_count = len(list(takewhile(lambda codec_id: codec_id == NO_CODEC_ID, codec_ids)))
    instruction_ids = text_ids[: max(0, text_only_count - ROLE_ROW_COUNT)]
    tag_ids = list(takewhile(lambda codec_id: codec_id != talker.codec_pad_id, codec_ids[text_only_count:]))
    speech_ids = text_ids[text_only_count + len(tag_ids) + 1 :]
    is_streaming = len(speech_ids) == 1
    if is_streaming:
        speech_ids = list(dropwhile(lambda text_id: text_id != speech_ids[0], looked_up_ids))
    spoken_ids = tuple(takewhile(lambda text_id: text_id < FIRST_SPECIAL_ID, speech_ids))

    # The language and the speaker are the user's choice; the other tags are fixed.
    has_language = len(tag_ids) > LANGUAGE_TAG_INDEX and tag_ids[0] == talker.codec_think_id
    speaker_ids = tag_ids[LANGUAGE_TAG_INDEX + (2 if has_language else 1) :][:1]
    talker = replace(
        talker,
        codec_language_id={"english": max(0, tag_ids[LANGUAGE_TAG_INDEX]) if has_language else 0},
        spk_id={"speaker": max(0, speaker_ids[0])} if speaker_ids else None,
    )
    config = replace(config, model=replace(config.model, talker_config=talker))
    prompt = build_prompt(config, spoken_ids, is_streaming=is_streaming)
    if not has_language:
        prompt.codec_ids[0] = get_nothink_id(talker)
        del prompt.codec_ids[LANGUAGE_TAG_INDEX]
        del prompt.text_ids[ROLE_ROW_COUNT + LANGUAGE_TAG_INDEX]
    return prompt._replace(text_ids=[*instruction_ids, *prompt.text_ids])
