"""Detecting and extrapolating superlinear growth, on times measured from real engines."""

import pytest

from ttsconform.suites.checks.growth import GrowthPoint, find_superlinear_points, predict_seconds

LENGTHS = (1, 2, 4, 7, 14)
OLD_GGML_CUDA_MS = [16, 56, 211, 635]


def build_sweep(milliseconds, work_exponent=1):
    pairs = zip(LENGTHS, milliseconds, strict=False)
    return [GrowthPoint(length, length**work_exponent, time_ms / 1e3) for length, time_ms in pairs]


def test_growth_needs_three_consecutive_intervals():
    assert find_superlinear_points(build_sweep(OLD_GGML_CUDA_MS))
    assert not find_superlinear_points(build_sweep([1, 4.8, 9, 95, 190]))  # healthy PyTorch
    assert not find_superlinear_points(build_sweep(OLD_GGML_CUDA_MS, work_exponent=2))  # as for attention
    assert not find_superlinear_points(build_sweep([0.016, 0.056, 0.211, 0.635]))


def test_the_next_point_of_the_quadratic_kernel_is_predicted():
    assert predict_seconds([(2, 56), (4, 211)], 7) == pytest.approx(635, rel=0.1)
