"""Parametrizes the conformance tests over backends and cases, and orders them."""

from collections.abc import Sequence

import pytest

from ttsconform.runners.backends import Backend
from ttsconform.suites.api import RunConfig


def parametrize_cases(metafunc: pytest.Metafunc, run_config: RunConfig) -> None:
    """Give a test that takes `op_case` or `stage_case` each such case, on each backend that can run it."""
    for argument_name, is_stage in (("op_case", False), ("stage_case", True)):
        if argument_name not in metafunc.fixturenames:
            continue
        cases = [case for case in run_config.cases if (case.op is None) == is_stage]
        parameters = []
        for backend in run_config.backends:
            # pytest-xdist would read an @ in a group's name as the start of the name.
            group_mark = pytest.mark.xdist_group(backend.name.replace("@", "-"))
            marks = (getattr(pytest.mark, backend.family), group_mark)
            parameters += [
                pytest.param(backend, case, id=f"{backend.name}/{case.id}", marks=marks)
                for case in cases
                if case.is_offered_by(backend)
            ]
        metafunc.parametrize(("backend", argument_name), parameters)


def get_backend_name(item: pytest.Item) -> str | None:
    """Return the backend of a conformance test; None for any other test."""
    backend = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
    return backend.name if isinstance(backend, Backend) else None


def sort_by_backend(items: list[pytest.Item], backends: Sequence[Backend]) -> None:
    """Group `items` by backend, so that one worker at a time holds a model. Drop empty parametrizations."""
    items[:] = [
        item
        for item in items
        if get_backend_name(item) or "check_conformance" not in getattr(item, "fixturenames", ())
    ]
    ranks: dict[str | None, int] = {backend.name: index for index, backend in enumerate(backends)}
    items.sort(key=lambda item: ranks.get(get_backend_name(item), len(ranks)))
