"""Checks the outputs of one ONNX node, on the inputs that it received."""

from collections.abc import Sequence
from dataclasses import replace
from math import ceil, sqrt

import msgspec
import numpy as np

from ttsconform.fixtures.native.onnx.nodes import RANDOM_OPS, OnnxCall
from ttsconform.fixtures.native.onnx.oracle.error_model import estimate_outputs
from ttsconform.fixtures.native.onnx.oracle.evaluation import evaluate_call
from ttsconform.fixtures.native.onnx.oracle.formulas import ELEMENTWISE_FORMULAS
from ttsconform.fixtures.native.onnx.oracle.linear import (
    CHECKSUM_CHANNEL_COUNT,
    LINEAR_OPS,
    build_linear_form,
    estimate_checksums,
)
from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.oracle import ExpectedValue
from ttsconform.fixtures.ops.oracle.generic import is_float_tensor
from ttsconform.fixtures.ops.precision import FORMATS, Contract
from ttsconform.suites.checks.tolerance import (
    EXACT_SIGMA,
    MAX_ERROR_SIGMAS,
    MAX_RMS_SIGMAS,
    NON_FINITE_ERROR,
    compare_values,
    compute_relative_error,
    report_wrong_shape,
)
from ttsconform.suites.checks.value_check import ValueCheckResult
from ttsconform.suites.results.schema import Accuracy

# NumPy gives the correctly rounded result of these in the tensors' own type, so equality with it passes.
EXACT_OPS = frozenset(
    """Abs Add And ArgMax ArgMin Cast Ceil Clip Concat ConstantOfShape Div Equal Expand Flatten Floor Gather
    GatherElements GatherND Greater GreaterOrEqual Identity LeakyRelu Less LessOrEqual Max Min Mul Neg NonZero
    Not Or Pad Pow Range ReduceMax ReduceMin Relu Reshape Round ScatterND Shape Sign Size Slice Split Sqrt
    Squeeze Sub Tile Transpose Trilu Unsqueeze Where""".split()  # noqa: SIM905
)
MIN_CHECKSUM_FLOPS = 2e7
CHUNK_VALUE_COUNT = 2**15  # an element-wise op is checked in chunks that fit in the CPU cache


class NoReferenceError(Exception):
    """No reference implementation evaluates the node."""


def check_node(call: OnnxCall, outputs: Sequence[Array | None], contract: Contract) -> ValueCheckResult:
    """Check `outputs`, which has None for each output that was not read. Raises NoReferenceError."""
    contract = adapt_contract(contract, [*call.values.values(), *outputs])
    try:
        with np.errstate(all="ignore"):
            return _check_outputs(call, outputs, contract)
    except MemoryError:
        raise
    except Exception as error:  # `onnx.reference` raises many types
        raise NoReferenceError(f"{type(error).__name__}: {error}".partition("\n")[0][:200]) from error


def adapt_contract(contract: Contract, tensors: Sequence[object]) -> Contract:
    """Widen the contract for f32 tensors to that of a node with `tensors`."""
    if any(getattr(tensor, "dtype", None) == np.float16 for tensor in tensors) and contract.output == "f32":
        return msgspec.structs.replace(contract, operand="f16", output="f16")
    return contract


def merge_value_checks(checks: Sequence[ValueCheckResult]) -> ValueCheckResult:
    """Return the worst of `checks`, with the element count of all."""
    worst = max(
        checks, key=lambda check: (bool(check.problem), max(check.accuracy.worst, check.accuracy.rms))
    )
    checked_count = sum(check.accuracy.checked_count for check in checks)
    return replace(worst, accuracy=msgspec.structs.replace(worst.accuracy, checked_count=checked_count))


def _check_outputs(call: OnnxCall, outputs: Sequence[Array | None], contract: Contract) -> ValueCheckResult:
    first_output = outputs[0]
    if call.op in RANDOM_OPS and first_output is not None:
        return _check_distribution(call, first_output)
    if call.op in EXACT_OPS:
        pairs = list(zip(outputs, evaluate_call(call), strict=True))
        if all(actual is None or np.array_equal(actual, exact) for actual, exact in pairs):
            return _build_pass(sum(actual.size for actual in outputs if actual is not None))
    if first_output is not None and (quick_check := _check_quickly(call, first_output, contract)):
        return quick_check
    # Without perturbation sigma is a lower bound, which is cheaper and enough for most nodes.
    value_check = _compare_outputs(call, outputs, estimate_outputs(call, contract, 0), contract)
    if value_check.problem and call.op not in LINEAR_OPS:
        return _compare_outputs(call, outputs, estimate_outputs(call, contract), contract)
    return value_check


def _build_pass(checked_count: int) -> ValueCheckResult:
    return ValueCheckResult(Accuracy(0.0, 0.0, checked_count))


def _check_quickly(call: OnnxCall, actual: Array, contract: Contract) -> ValueCheckResult | None:
    """Check every element of a large output at a lower cost. None means that the full check must decide."""
    if call.op in LINEAR_OPS:
        form = build_linear_form(call)
        if form.weight_axis is None or 2 * actual.size * form.term_count < MIN_CHECKSUM_FLOPS:
            return None
        if actual.shape[form.output_axis] != form.weight.shape[form.weight_axis]:
            return None
        if not np.isfinite(actual).all():
            return None
        sums, expected = estimate_checksums(form, contract, actual)
        if form.is_integer:
            expected = ExpectedValue(expected.value, expected.sigma + EXACT_SIGMA)
        accuracy, problem, _ = compare_values(sums, expected)
        accuracy.checked_count = actual.size
        if not problem:
            return _build_result(call, accuracy, problem, sums, expected)
        full_check = _compare_outputs(call, [actual], estimate_outputs(call, contract), contract)
        if full_check.problem:
            return full_check
        return ValueCheckResult(accuracy, f"in sums of {CHECKSUM_CHANNEL_COUNT} channels, {problem}")
    is_chunkable = call.op in ELEMENTWISE_FORMULAS and actual.size > CHUNK_VALUE_COUNT
    if not is_chunkable or np.broadcast_shapes(*(x.shape for x in call.values.values())) != actual.shape:
        return None
    chunk_count = ceil(actual.size / CHUNK_VALUE_COUNT)
    columns = [
        [value.ravel()] * chunk_count
        if value.size == 1
        else np.array_split(np.broadcast_to(value, actual.shape).ravel(), chunk_count)
        for value in (actual, *call.values.values())
    ]
    checks = []
    for actual_chunk, *input_chunks in zip(*columns, strict=True):
        chunk_call = replace(call, values=dict(zip(call.values, input_chunks, strict=True)))
        (expected,) = estimate_outputs(chunk_call, contract, 0)
        checks.append(_compare_output(chunk_call, actual_chunk, expected, contract))
        if checks[-1].problem:
            return None
    return merge_value_checks(checks)


def _compare_outputs(
    call: OnnxCall, outputs: Sequence[Array | None], expected: Sequence[ExpectedValue], contract: Contract
) -> ValueCheckResult:
    checks = [_build_pass(0)]
    for index, actual in enumerate(outputs):
        if actual is not None:
            checks.append(_compare_output(call, actual, expected[index], contract))
            if index and checks[-1].problem:
                checks[-1].problem = f"in output {index}, {checks[-1].problem}"
    return merge_value_checks(checks)


def _compare_output(
    call: OnnxCall, actual: Array, expected: ExpectedValue, contract: Contract
) -> ValueCheckResult:
    value, sigma = expected
    if actual.shape != value.shape:
        accuracy, problem, _ = report_wrong_shape(actual.shape, value.shape)
        return ValueCheckResult(accuracy, problem)
    if not actual.size:
        return _build_pass(0)
    if not is_float_tensor(actual):  # sigma is the permitted difference
        expected = ExpectedValue(value.astype(np.float64), sigma / MAX_RMS_SIGMAS + EXACT_SIGMA)
    elif not (np.isfinite(value).all() and np.isfinite(sigma).all() and np.isfinite(actual).all()):
        is_explained = _find_explained_elements(call, actual, expected, contract)
        actual = np.where(is_explained, 0, actual)
        expected = ExpectedValue(np.where(is_explained, 0, value), np.where(is_explained, 1, sigma))
    accuracy, problem, _ = compare_values(np.atleast_1d(actual), ExpectedValue(*np.atleast_1d(*expected)))
    return _build_result(call, accuracy, problem, actual, expected)


def _build_result(
    call: OnnxCall, accuracy: Accuracy, problem: str, actual: Array, expected: ExpectedValue
) -> ValueCheckResult:
    layer_errors = [(call.node.name, compute_relative_error(actual, expected.value))]
    return ValueCheckResult(accuracy, problem, layer_errors=layer_errors)


def _find_explained_elements(
    call: OnnxCall, actual: Array, expected: ExpectedValue, contract: Contract
) -> Array:
    """Return where NaN or infinity is the correct result, or where an input's NaN leaves it undefined."""
    value, sigma = expected
    largest = FORMATS[contract.output].largest
    may_overflow = (np.abs(value) + MAX_ERROR_SIGMAS * sigma >= largest) | np.isinf(value)
    is_explained = (np.isnan(value) & np.isnan(actual)) | (may_overflow & (actual == np.sign(value) * np.inf))
    is_explained |= np.isfinite(value) & ~np.isfinite(sigma) & (actual == value.astype(actual.dtype))
    inputs = [x for x in call.values.values() if is_float_tensor(x)]
    if any(np.isnan(x).any() for x in inputs):
        is_explained |= ~np.isfinite(value) | ~np.isfinite(sigma)
    elif any(np.isinf(x).any() for x in inputs):  # the order of a sum decides between NaN and infinity
        is_explained |= ~np.isfinite(value) & ~np.isfinite(actual)
    return np.asarray(is_explained)


def _check_distribution(call: OnnxCall, actual: Array) -> ValueCheckResult:
    """Check the shape, mean and variance of a random op's output."""
    attrs = call.attrs
    if call.op.startswith("RandomNormal"):
        mean = attrs.get("mean", 0.0)
        deviation = attrs.get("scale", 1.0)
    elif call.op.startswith("RandomUniform"):
        mean = (attrs.get("low", 0.0) + attrs.get("high", 1.0)) / 2
        deviation = (attrs.get("high", 1.0) - attrs.get("low", 0.0)) / sqrt(12)
    else:
        raise NotImplementedError(f"the distribution of {call.op} is not checked")
    shape = tuple(attrs["shape"]) if "shape" in attrs else call.inputs[0].shape
    if actual.shape != shape:
        accuracy, problem, _ = report_wrong_shape(actual.shape, shape)
        return ValueCheckResult(accuracy, problem)
    if not actual.size or (not deviation and (actual == mean).all()):
        return _build_pass(actual.size)
    scores = (actual.astype(np.float64) - mean) / deviation
    # The cube root of a mean square is nearly normal (Wilson and Hilferty).
    root_variance = 2 / (9 * scores.size)
    power_score = (np.square(scores).mean() ** (1 / 3) - 1 + root_variance) / sqrt(root_variance)
    ratio = np.abs([scores.mean() * sqrt(scores.size), power_score]).max() / MAX_ERROR_SIGMAS
    ratio = float(f"{np.fmin(ratio, NON_FINITE_ERROR):.4g}")
    problem = (
        f"expected the mean {mean:.3g} and the standard deviation {deviation:.3g}, "
        f"got {actual.mean(dtype=np.float64):.3g} and {actual.std(dtype=np.float64):.3g}"
    )
    return ValueCheckResult(Accuracy(ratio, 0.0, actual.size), problem if ratio > 1 else "")
