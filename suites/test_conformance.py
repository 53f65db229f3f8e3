"""The conformance tests. `plugin/collection.py` parametrizes them, and `ConformanceRun` runs each case."""

from collections.abc import Callable

import pytest

from ttsconform.runners.backends import Backend
from ttsconform.suites.cases.case_types import Case

pytestmark = pytest.mark.backend


def test_op(backend: Backend, op_case: Case, check_conformance: Callable[[Backend, Case], None]) -> None:
    """Check one op, on recorded or seeded inputs, for tolerance, latency and hangs."""
    check_conformance(backend, op_case)


def test_whole(
    backend: Backend, stage_case: Case, check_conformance: Callable[[Backend, Case], None]
) -> None:
    """Check a whole stage, which exposes faults of fusion, aliasing and launch overhead."""
    check_conformance(backend, stage_case)
