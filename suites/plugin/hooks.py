"""The pytest hooks and fixtures that run conformance cases."""

import shutil
import tempfile
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any

import msgspec
import pytest

from ttsconform.fixtures.errors import InputError
from ttsconform.runners.backends import FAMILIES, Backend
from ttsconform.suites.api import ConformanceRun, RunConfig
from ttsconform.suites.cases.case_types import Case
from ttsconform.suites.plugin.collection import get_backend_name, parametrize_cases, sort_by_backend
from ttsconform.suites.plugin.options import OPTION_PREFIX, add_options, merge_options
from ttsconform.suites.plugin.project_collection import (
    PROJECT_TABLE_KEY,
    ProjectCollector,
    is_suite_requested,
)
from ttsconform.suites.plugin.result_reporter import RESULT_ATTRIBUTE, ResultReporter
from ttsconform.suites.results.formatting import escape_controls, format_failure
from ttsconform.suites.results.run_status import forbids_skips, is_failure
from ttsconform.suites.results.schema import BackendInfo, Result

BAD_INPUT_STATUS = 2
RUN_CONFIG_KEY = pytest.StashKey[RunConfig]()
LOCK_DIRECTORY_KEY = pytest.StashKey[str]()
FAILED_STARTS_KEY = pytest.StashKey[set[str]]()  # backends whose failure to start was reported


def pytest_addoption(parser: pytest.Parser) -> None:
    add_option = parser.getgroup("ttsconform").addoption
    add_options(add_option, flag_prefix=OPTION_PREFIX, destination_prefix=OPTION_PREFIX)


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "backend: a conformance test of a backend")
    config.addinivalue_line("markers", "xdist_group: tests that pytest-xdist keeps in one process")
    for family in FAMILIES:
        config.addinivalue_line("markers", f"{family}: a conformance test of a backend of this family")
    table = config.stash.get(PROJECT_TABLE_KEY, None)
    if table and not is_suite_requested(config, table):
        return
    if table and not config.option.pyargs:
        config.pluginmanager.register(ProjectCollector(table.path))
    if getattr(config.option, "dist", "") == "load":
        config.option.dist = "loadgroup"  # each backend stays in one process, with its worker
    xdist_input = getattr(config, "workerinput", None)
    if xdist_input:
        config.option.loadgroup = True
        config.stash[LOCK_DIRECTORY_KEY] = xdist_input["ttsconform_locks"]
    else:
        lock_directory = tempfile.mkdtemp(prefix="ttsconform-locks-")
        config.stash[LOCK_DIRECTORY_KEY] = lock_directory
        config.add_cleanup(lambda: shutil.rmtree(lock_directory, ignore_errors=True))
    arguments = {
        name.removeprefix(OPTION_PREFIX): value
        for name, value in vars(config.option).items()
        if name.startswith(OPTION_PREFIX)
    }
    try:
        run_config = RunConfig(merge_options(arguments, table))
    except InputError as error:
        pytest.exit(str(error), returncode=BAD_INPUT_STATUS)
    config.stash[RUN_CONFIG_KEY] = run_config
    if not xdist_input and not config.option.collectonly:
        config.pluginmanager.register(ResultReporter(run_config), ResultReporter.NAME)


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    node.workerinput["ttsconform_locks"] = node.config.stash.get(LOCK_DIRECTORY_KEY, None)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "check_conformance" in metafunc.fixturenames:
        parametrize_cases(metafunc, metafunc.config.stash[RUN_CONFIG_KEY])


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if RUN_CONFIG_KEY in config.stash:
        sort_by_backend(items, config.stash[RUN_CONFIG_KEY].backends)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """Move the encoded result to the report, whose attributes pytest-xdist sends to the main process."""
    report = yield
    if encoded_result := vars(item).pop(RESULT_ATTRIBUTE, None):
        setattr(report, RESULT_ATTRIBUTE, encoded_result)
    return report


@pytest.fixture(scope="module")
def conformance_run(request: pytest.FixtureRequest) -> Iterator[ConformanceRun]:
    """The run on the backends that have a selected test."""
    run_config = request.config.stash[RUN_CONFIG_KEY]
    selected_names = set(map(get_backend_name, request.session.items))
    backends = [backend for backend in run_config.backends if backend.name in selected_names]
    with run_config.start_run(backends, Path(request.config.stash[LOCK_DIRECTORY_KEY])) as run:
        yield run


@pytest.fixture
def check_conformance(
    request: pytest.FixtureRequest, conformance_run: ConformanceRun
) -> Callable[[Backend, Case], None]:
    """A function that runs a case, records its result, and ends the test according to the verdict."""
    run_config = request.config.stash[RUN_CONFIG_KEY]

    def check_case(backend: Backend, case: Case) -> None:
        result = conformance_run.run_case(backend.name, case)
        info = conformance_run.describe_backend(backend.name)
        info.required = run_config.is_required(backend.name, is_available=not info.unavailable)
        run_config.expectations.apply_to(result, info.version)
        if not info.unavailable:
            peer_names = conformance_run.list_peer_backends(backend.name) if result.verdict == "slow" else []
            result.replay = run_config.build_replay_command(result, peer_names)
        setattr(request.node, RESULT_ATTRIBUTE, msgspec.json.encode((result, info)).decode())
        _raise_test_outcome(result, info, request.config.stash.setdefault(FAILED_STARTS_KEY, set()))

    return check_case


def _raise_test_outcome(result: Result, info: BackendInfo, failed_starts: set[str]) -> None:
    if result.expected:
        pytest.xfail(escape_controls(f"{result.verdict}: {result.expectation}"))
    if info.name in failed_starts:
        pytest.skip(f"{result.verdict}: as for its first case")  # the run has already failed
    if is_failure(result, forbids_skips(info)):
        if info.unavailable:
            failed_starts.add(info.name)
        pytest.fail(format_failure(result), pytrace=False)
    if result.verdict != "pass":
        pytest.skip(escape_controls(f"{result.verdict}: {result.message}"))
