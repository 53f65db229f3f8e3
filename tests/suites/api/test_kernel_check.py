"""`assert_conforms` on NumPy and PyTorch functions."""

import numpy as np
import pytest
import torch

from ttsconform.suites.api import assert_conforms


def compute_snake(x, frequency, gain, sin=np.sin):
    return x + gain[:, None] * sin(frequency[:, None] * x) ** 2


def compute_snake_with_f16_sine(x, frequency, gain):
    return compute_snake(
        x, frequency, gain, lambda angle: np.sin(angle.astype(np.float16)).astype(np.float32)
    )


def test_a_correct_f32_snake_passes_in_numpy_and_in_pytorch():
    assert_conforms("snake", compute_snake)
    assert_conforms("snake", lambda *inputs: compute_snake(*inputs, sin=torch.sin))


def test_an_f16_sine_fails_with_the_shapes_the_error_and_the_diagnosis():
    with pytest.raises(AssertionError, match=r"(?s)shapes: x f32\[.*times the bound.*diagnosis: .*f16"):
        assert_conforms("snake", compute_snake_with_f16_sine)


def test_the_precision_argument_allows_that_format():
    assert_conforms("snake", compute_snake_with_f16_sine, "f16")


def test_attributes_arrive_by_keyword():
    assert_conforms("clamp", lambda x, *, low, high: np.clip(x, low, high))


@pytest.mark.parametrize(("op", "precision"), [("snek", "f32"), ("snake", "f8")])
def test_an_unknown_op_or_precision_is_an_error(op, precision):
    with pytest.raises(ValueError, match="unknown"):
        assert_conforms(op, compute_snake, precision)
