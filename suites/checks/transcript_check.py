"""Compares synthesized speech and its transcript with the requested text.

Errors are counted in letters, so that a recognizer's misspelling costs little and a missing word costs more.
"""

import re
from collections.abc import Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

import numpy as np

from ttsconform.fixtures.ops.encoding import Array

MAX_LOCAL_ERROR_COUNT = 10  # letters in one mismatch: about two and a half English words
MAX_ERROR_RATE = 0.2  # of all letters
MIN_ANCHOR_WORD_COUNT = 2  # a single matching word, such as "the", does not end a mismatch
MAX_QUOTED_WORD_COUNT = 12

WINDOW_SECONDS = 0.02
MIN_AUDIBLE_LEVEL = 0.25  # relative to the whole signal's RMS: above breaths and room noise
MAX_UNRECOGNIZED_SECONDS = 1.0  # several times the duration of a phoneme
MAX_FINAL_LEVEL = 0.5  # relative to the whole signal's RMS: a complete utterance decays


class Transcript(NamedTuple):
    """A recognizer's output."""

    text: str
    letter_start_seconds: Sequence[float]  # in ascending order


class TranscriptCheckResult(NamedTuple):
    """The outcome of `check_transcript`. `problem` is empty if the speech matches the text."""

    problem: str
    error_count: int
    letter_count: int


class _Mismatch(NamedTuple):
    start_index: int  # among the expected words
    expected_words: list[str]
    actual_words: list[str]

    @property
    def error_count(self) -> int:
        """The number of letters that are missing, extra or replaced."""
        expected = "".join(self.expected_words)
        actual = "".join(self.actual_words)
        blocks = SequenceMatcher(None, expected, actual, autojunk=False).get_matching_blocks()
        return max(len(expected), len(actual)) - sum(block.size for block in blocks)


def check_transcript(
    text: str, transcript: Transcript, samples: Array, sample_rate: int
) -> TranscriptCheckResult:
    """Check that the mono `samples`, recognized as `transcript`, contain all of `text` and nothing else."""
    expected_words = _split_words(text)
    mismatches = _list_mismatches(expected_words, _split_words(transcript.text))
    error_count = sum(mismatch.error_count for mismatch in mismatches)
    letter_count = _count_letters(expected_words)
    problem = _find_local_error(mismatches, expected_words)
    if not problem and error_count > MAX_ERROR_RATE * letter_count:
        problem = (
            f"{error_count} of {letter_count} letters are wrong: {_quote_words(transcript.text.split())}"
        )
    problem = problem or _find_signal_defect(samples, sample_rate, transcript.letter_start_seconds)
    return TranscriptCheckResult(problem, error_count, letter_count)


def _split_words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower().replace("'", ""))


def _count_letters(words: Sequence[str]) -> int:
    return sum(map(len, words))


def _list_mismatches(expected_words: list[str], actual_words: list[str]) -> list[_Mismatch]:
    """Return the spans that differ, between runs of at least `MIN_ANCHOR_WORD_COUNT` matching words."""
    *blocks, end_sentinel = SequenceMatcher(
        None, expected_words, actual_words, autojunk=False
    ).get_matching_blocks()
    anchors = [block for block in blocks if block.size >= MIN_ANCHOR_WORD_COUNT]
    mismatches = []
    expected_start = actual_start = 0
    for expected_end, actual_end, size in [*anchors, end_sentinel]:
        expected_span = expected_words[expected_start:expected_end]
        actual_span = actual_words[actual_start:actual_end]
        if expected_span != actual_span:
            mismatches.append(_Mismatch(expected_start, expected_span, actual_span))
        expected_start = expected_end + size
        actual_start = actual_end + size
    return mismatches


def _find_local_error(mismatches: Sequence[_Mismatch], all_words: Sequence[str]) -> str:
    """Describe the first mismatch that misrecognition does not explain, or return an empty string."""
    for mismatch in mismatches:
        start_index, expected_words, actual_words = mismatch
        details = (
            f"at word {start_index + 1} of {len(all_words)}, "
            f"expected {_quote_words(expected_words)}, recognized {_quote_words(actual_words)}"
        )
        is_final = start_index + len(expected_words) == len(all_words)
        missing_letter_count = _count_letters(expected_words) - _count_letters(actual_words)
        if is_final and start_index > 0 and missing_letter_count >= len(all_words[-1]):
            return f"the speech is truncated: {details}"
        if mismatch.error_count > MAX_LOCAL_ERROR_COUNT:
            return f"the words differ: {details}"
    return ""


def _quote_words(words: Sequence[str]) -> str:
    if not words:
        return "nothing"
    suffix = f" ... ({len(words)} words)" if len(words) > MAX_QUOTED_WORD_COUNT else ""
    return f'"{" ".join(words[:MAX_QUOTED_WORD_COUNT])}"{suffix}'


def _find_signal_defect(samples: Array, sample_rate: int, letter_start_seconds: Sequence[float]) -> str:
    """Describe a defect that leaves the transcript's text unchanged, or return an empty string."""
    window_length = round(WINDOW_SECONDS * sample_rate)
    window_count = len(samples) // window_length
    windows = samples[: window_count * window_length].reshape(window_count, window_length)
    signal_level = samples.std()
    is_audible = windows.std(axis=1) > MIN_AUDIBLE_LEVEL * signal_level
    audible_times = np.flatnonzero(is_audible) * window_length / sample_rate

    # Interval i ends at letter i, and the last one at the end of the audio.
    interval_indices = np.searchsorted(letter_start_seconds, audible_times)
    audible_seconds = np.bincount(interval_indices, minlength=1) * WINDOW_SECONDS
    if audible_seconds.max() > MAX_UNRECOGNIZED_SECONDS:
        start_seconds = [0.0, *letter_start_seconds][audible_seconds.argmax()]
        return (
            f"{audible_seconds.max():.1f} s of sound after {start_seconds:.1f} s is not speech, "
            "as from noise or a loop"
        )
    if samples[-window_length:].std() > MAX_FINAL_LEVEL * signal_level:
        return "the speech is truncated: the audio ends at the level of speech, with no decay"
    return ""
