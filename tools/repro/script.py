"""Write `repro.py` and its tensors: the engine's calls, followed by the check that shows the fault."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from ttsconform.fixtures.errors import InputError
from ttsconform.fixtures.ops.precision import Contract
from ttsconform.runners.backends import Backend
from ttsconform.runners.isolation.process import WorkerFailure, call_in_worker
from ttsconform.runners.isolation.supervisor import START_TIMEOUT_SECONDS
from ttsconform.suites.cases.workload import Workload
from ttsconform.suites.checks import tolerance
from ttsconform.suites.checks.expected_values import compute_expected_outputs
from ttsconform.suites.execution.native_case import NativeCase
from ttsconform.tools.repro.engine_export import EngineExport, ExportRequest, export_graph
from ttsconform.tools.repro.shrinking import Failure, TimeLimit

SCRIPT_FILE_NAME = "repro.py"
FAULT_MARKER = "FAULT"  # starts the message with which a script reports the fault
TIMED_RUN_COUNT = 5
SCRIPT_HEADER = '''\
"""Exit with status 0 if the fault is fixed. report.md describes the fault."""

import sys
import time
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent

'''
VALUE_CHECK_TEMPLATE = """\
# The float64 results, and for each element the error (sigma) that rounding explains.
expected_arrays = np.load(HERE / "expected.npz")
for attempt in ("first", "second"):
    run()
    for index, name in enumerate({output_names}):
        actual = read(name)
        expected = expected_arrays[f"value{{index}}"]
        sigma = expected_arrays[f"sigma{{index}}"]
        if actual.shape != expected.shape:
            sys.exit(f"{marker}: {{name}} has the shape {{actual.shape}}, expected {{expected.shape}}")
        errors = np.nan_to_num(np.abs(actual - expected) / sigma, nan=np.inf, posinf=np.inf)
        errors = np.where((actual == expected) | np.isnan(expected), 0, errors)  # infinite or undefined
        rms_error = np.sqrt((errors**2).sum() / max(errors.size, {min_rms_element_count}))
        if errors.max() > {max_error:g} or rms_error > {max_rms_error:g}:
            mismatch_count = (errors > {max_error:g}).sum()
            print(f"{{mismatch_count}} of {{errors.size}} values are out of bounds on the {{attempt}} run")
            worst = tuple(map(int, np.unravel_index(errors.argmax(), errors.shape)))
            bounds = f"{{expected[worst]:.7g}} +/- {{{max_error:g} * sigma[worst]:.2g}}"
            sys.exit(f"{marker}: {{name}}{{list(worst)}} is {{actual[worst]:.7g}}, expected {{bounds}}")
print("ok: the values are within tolerance")
"""
TIME_CHECK_TEMPLATE = """\
times_ms = []
for _ in range({run_count}):
    start_seconds = time.perf_counter()
    run()
    times_ms.append((time.perf_counter() - start_seconds) * 1e3)
if min(times_ms) > {limit_ms:.4g}:  # on the device that report.md names: {reason}
    sys.exit(f"{marker}: {run_label} takes {{min(times_ms):.4g}} ms, and the limit is {limit_ms:.4g} ms")
print(f"ok: {run_label} takes {{min(times_ms):.4g}} ms")
"""
COMPLETION_CHECK_TEMPLATE = """\
for _ in range(2):
    run()
    for name in {output_names}:
        read(name)
print("ok: the run completed")
"""


def write_script(
    output_directory: Path, backend: Backend, failure: Failure, contracts: Sequence[Contract]
) -> bool:
    """Write the script for `failure` and its data files. Return whether it runs without ttsconform.

    `contracts` are those that the suite held the failure's values to.
    """
    export = _export_workload(output_directory, backend, failure.workload)
    if failure.time_limit:
        check_code = _format_time_check(failure.time_limit)
    elif failure.result.verdict == "wrong":
        output_names = _write_expected_values(output_directory, failure, contracts)
        check_code = _format_value_check(output_names)
    else:
        check_code = COMPLETION_CHECK_TEMPLATE.format(output_names=failure.workload.graph.outputs)
    script = f"{SCRIPT_HEADER}{export.code}\n\n{check_code}"
    (output_directory / SCRIPT_FILE_NAME).write_text(script, "utf-8")
    return export.is_standalone


def _export_workload(output_directory: Path, backend: Backend, workload: Workload) -> EngineExport:
    request = ExportRequest(
        factory=backend.factory,
        options=backend.options,
        graph=workload.graph,
        sources=workload.sources,
        output_directory=str(output_directory.absolute()),
    )
    try:
        return call_in_worker(
            f"{export_graph.__module__}:{export_graph.__name__}",
            msgspec.to_builtins(request),
            EngineExport,
            timeout_seconds=START_TIMEOUT_SECONDS,
            activity="writing the script",
        )
    except WorkerFailure as error:
        message = f"cannot write a script for {backend.name}: {error}\n{error.output}"
        raise InputError(message.strip()) from None


def _write_expected_values(
    output_directory: Path, failure: Failure, contracts: Sequence[Contract]
) -> list[str]:
    """Write the suite's expected values to expected.npz, and return the output names in its order."""
    if isinstance(failure.case, NativeCase):
        expected_outputs = failure.case.compute_expected_outputs(failure.workload, contracts)
    else:
        expected_outputs = compute_expected_outputs(failure.case, failure.workload, contracts)
    output_names = [name for name in failure.workload.graph.outputs if name in expected_outputs]
    arrays: dict[str, Any] = {}
    for index, name in enumerate(output_names):
        value, sigma = np.broadcast_arrays(*expected_outputs[name])
        arrays[f"value{index}"] = value
        arrays[f"sigma{index}"] = sigma
    np.savez_compressed(output_directory / "expected.npz", **arrays)
    return output_names


def _format_value_check(output_names: Sequence[str]) -> str:
    return VALUE_CHECK_TEMPLATE.format(
        marker=FAULT_MARKER,
        output_names=output_names,
        max_error=tolerance.MAX_ERROR_SIGMAS,
        max_rms_error=tolerance.MAX_RMS_SIGMAS,
        min_rms_element_count=tolerance.MIN_RMS_ELEMENT_COUNT,
    )


def _format_time_check(limit: TimeLimit) -> str:
    return TIME_CHECK_TEMPLATE.format(
        marker=FAULT_MARKER,
        run_count=1 if limit.is_for_first_run else TIMED_RUN_COUNT,
        run_label="the first run" if limit.is_for_first_run else "the best run",
        limit_ms=limit.milliseconds,
        reason=limit.reason,
    )
