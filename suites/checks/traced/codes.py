"""Recovers the codes that the engine sampled, and checks that its logits allow them."""

from collections.abc import Collection, Sequence

import numpy as np

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.suites.checks.traced.tensors import Lookup

UNKNOWN_CODE = -1


def recover_codes(
    frame_starts: Sequence[int],
    talker_lookups: Sequence[Sequence[Lookup]],
    vocoder_lookups: Sequence[Sequence[Lookup]],
) -> Array:
    """Return the codes as [frames, codebooks], from the lookups in each codebook's two tables.

    `frame_starts` are the trace indices of the talker's logits. A code is the first id that the language
    model looked up after its frame's start, or else the vocoder's.
    """
    codes: dict[tuple[int, int], int] = {}
    for group, lookups in enumerate(talker_lookups):
        for lookup in lookups:
            frame = int(np.searchsorted(frame_starts, lookup.output.index)) - 1
            if frame >= 0:
                codes.setdefault((frame, group), lookup.ids[0])
    frame_count = max((frame + 1 for frame, _ in codes), default=0)
    for group, lookups in enumerate(vocoder_lookups):
        for frame, code in enumerate(code for lookup in lookups for code in lookup.ids):
            codes.setdefault((frame, group), code)
    frame_count = frame_count or max((frame + 1 for frame, _ in codes), default=0)
    groups = range(len(vocoder_lookups))
    rows = [[codes.get((frame, group), UNKNOWN_CODE) for group in groups] for frame in range(frame_count)]
    return np.array(rows, np.int64).reshape(frame_count, len(groups))


def compute_code_rank(logits: Array, code: int, penalized_codes: Collection[int] = ()) -> int:
    """Return the best rank, from 1, that `code` can have under any penalty on `penalized_codes`."""
    if code >= len(logits):
        return len(logits) + 1
    is_higher = logits > logits[code]
    is_higher[[other for other in penalized_codes if other < len(logits)]] = False
    return 1 + int(np.count_nonzero(is_higher))
