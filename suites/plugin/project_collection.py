"""Collects the conformance tests in a user's project, as the content of its `pyproject.toml`."""

import re
from importlib import import_module
from pathlib import Path

import pytest

from ttsconform.suites.plugin.project_table import ProjectTable

PROJECT_TABLE_KEY = pytest.StashKey[ProjectTable]()
TEST_MODULE_NAME = "ttsconform.suites.test_conformance"
BACKEND_MARKER = re.compile(r"(?<!not )\bbackend\b")


def names_path(config: pytest.Config, path: Path) -> bool:
    """Whether an argument of the session is `path`, or a node id in it."""
    directory = config.invocation_params.dir
    return any(
        (directory / argument.partition("::")[0]).resolve() == path.resolve() for argument in config.args
    )


def is_suite_requested(config: pytest.Config, table: ProjectTable) -> bool:
    """Whether the session asks for the cases: by the marker, by a node id, or by their package."""
    names_package = any(argument.startswith("ttsconform.suites") for argument in config.args)
    return (
        names_package or bool(BACKEND_MARKER.search(config.option.markexpr)) or names_path(config, table.path)
    )


class ProjectCollector:
    """The plugin object that adds the cases to a session. Their node ids start with the file's path."""

    def __init__(self, path: Path) -> None:
        self._path = path.resolve()

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        config = session.config
        if not names_path(config, self._path):
            config.args.append(str(self._path))

    def pytest_collect_file(self, file_path: Path, parent: pytest.Collector) -> pytest.Module | None:
        if file_path.name != self._path.name or file_path.resolve() != self._path:
            return None
        module: pytest.Module = pytest.Module.from_parent(parent, path=file_path)
        module.obj = import_module(TEST_MODULE_NAME)
        module.add_marker("backend")  # pytest reads `pytestmark` only from a module that it imports itself
        return module
