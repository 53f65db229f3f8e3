"""The comparison of a transcript with the requested text, on synthetic signals."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ttsconform.suites.checks.transcript_check import Transcript, check_transcript
from ttsconform.tools.server.prompts import LONG_PROMPT

SAMPLE_RATE = 8000
TEXT = "The morning train left the station a little late."
TONE = np.sin(np.arange(3 * SAMPLE_RATE) / 3)
SIGNAL = np.pad(TONE, (0, SAMPLE_RATE // 10))
LETTER_START_SECONDS = np.arange(0, 3, 0.1)
LONG_SENTENCES = LONG_PROMPT.split(". ")


def find_problem(recognized_text, text=TEXT, samples=SIGNAL, letter_start_seconds=LETTER_START_SECONDS):
    transcript = Transcript(recognized_text, letter_start_seconds)
    return check_transcript(text, transcript, samples, SAMPLE_RATE).problem


@pytest.mark.parametrize(
    "recognized_text",
    [
        "THE MORNING TRAIN LEFT THE STATION A LITTLE LATE",
        "the mourning trane left a station a little lait",
        "morning train left thestation a little late",
    ],
)
def test_misrecognition_is_tolerated(recognized_text):
    assert find_problem(recognized_text) == ""


@pytest.mark.parametrize(
    ("recognized_text", "message"),
    [
        ("", "recognized nothing"),
        ("the morning train left the station a little", 'truncated: at word 9 of 9, expected "late"'),
        ("the morning train a little late", 'expected "left the station", recognized nothing'),
        ("the morning train la la la la la la left the station a little late", "expected nothing"),
        ("the morning bus drove by our old farm a little late", "the words differ"),
        ("train left the a little late", "17 of 40 letters are wrong"),
    ],
)
def test_wrong_words_are_reported(recognized_text, message):
    assert message in find_problem(recognized_text)


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.integers(0, len(LONG_SENTENCES) - 1), st.sampled_from([0, 2]))
def test_any_dropped_or_repeated_sentence_of_a_long_text_is_reported(index, copy_count):
    sentences = [*LONG_SENTENCES[:index], *[LONG_SENTENCES[index]] * copy_count, *LONG_SENTENCES[index + 1 :]]
    assert "at word" in find_problem(" ".join(sentences), LONG_PROMPT)


@pytest.mark.parametrize("start_seconds", [-0.1, 0.8, 1.5])
def test_sound_with_no_letters_is_reported(start_seconds):
    times = [seconds for seconds in LETTER_START_SECONDS if not 0 < seconds - start_seconds < 1.5]
    assert "is not speech" in find_problem(TEXT, letter_start_seconds=times)


def test_silence_with_no_letters_is_tolerated():
    assert find_problem(TEXT, samples=np.pad(SIGNAL, (0, 3 * SAMPLE_RATE))) == ""


def test_ending_with_no_decay_is_reported():
    assert "no decay" in find_problem(TEXT, samples=TONE)
