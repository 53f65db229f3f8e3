"""Checks one kernel, given as a NumPy or PyTorch function, in the caller's process."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.precision import FORMATS, Contract, Format
from ttsconform.fixtures.ops.schemas import OPS
from ttsconform.golden.store import goldens_for
from ttsconform.suites.api.run_config import collect_cases
from ttsconform.suites.cases.case_types import Case
from ttsconform.suites.cases.tiers import TIERS
from ttsconform.suites.cases.workload import Workload, format_shapes
from ttsconform.suites.checks.expected_values import load_op_inputs
from ttsconform.suites.checks.value_check import check_op_output
from ttsconform.suites.execution.scenario_session import ScenarioCase, check_each_workload

SWEEP_POINT_COUNT = 2  # longer points check speed, which this does not


def assert_conforms(op: str, kernel: Callable[..., Any], precision: Format | Contract = "f32") -> None:
    """Raise AssertionError unless `kernel` computes `op` within tolerance on each of its smoke-tier cases.

    `kernel` takes the op's inputs in order and its attributes by keyword. It gets NumPy arrays, or CPU
    tensors if it rejects those and PyTorch is loaded. `precision` is the format to which it may round its
    operands and its output, or a whole Contract.
    """
    __tracebackhide__ = True
    if op not in OPS:
        raise ValueError(f"unknown op {op!r}; the ops are {', '.join(sorted(OPS))}")
    contract = _create_contract(precision)
    checked_count = 0
    for case, workload in _generate_workloads(op):
        actual = _call_kernel(kernel, workload)
        value_check = check_op_output(
            workload, contract, actual, sampled=case.samples_output, is_exact=case.is_exact
        )
        if value_check.range_overflow:
            continue
        if value_check.problem:
            fields = {
                "case": case.id,
                "shapes": format_shapes(workload.graph),
                "contract": str(contract),
                "error": value_check.problem,
                "diagnosis": value_check.diagnosis,
            }
            details = "".join(f"\n  {label}: {text}" for label, text in fields.items() if text)
            raise AssertionError(f"the kernel for {op} is wrong{details}")
        checked_count += 1
    if not checked_count:
        raise AssertionError(f"no case of {op} could be checked under the contract: {contract}")


def _create_contract(precision: Format | Contract) -> Contract:
    if isinstance(precision, Contract):
        return precision
    if precision not in FORMATS:
        raise ValueError(f"unknown precision {precision!r}; pass a Contract, or one of {', '.join(FORMATS)}")
    return Contract(operand=precision, output="f32" if precision == "tf32" else precision)


def _generate_workloads(op: str) -> Iterator[tuple[Case, Workload]]:
    for case in collect_cases(goldens_for("smoke", []), TIERS["smoke"]):
        if case.op != op or case.weight_type != "f32" or case.mode:
            continue
        if not isinstance(case, ScenarioCase):
            yield from ((case, workload) for workload in case.workloads[:SWEEP_POINT_COUNT])
        elif case.script is check_each_workload:  # other scripts need a runner
            yield from ((case, workload) for workload in case.workloads)


def _call_kernel(kernel: Callable[..., Any], workload: Workload) -> Array:
    attrs = workload.graph.nodes[0].attrs
    inputs = load_op_inputs(workload)
    torch = sys.modules.get("torch")
    try:
        output = kernel(*map(np.array, inputs), **attrs)  # copies, which the kernel may overwrite
    except (TypeError, AttributeError):
        if torch is None:
            raise
        output = kernel(*map(torch.tensor, inputs), **attrs)
    if torch and isinstance(output, torch.Tensor):
        output = output.detach().float().cpu()
    return np.asarray(output, np.float32)
