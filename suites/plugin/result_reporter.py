"""Collects results in pytest's main process, writes them, and sets the exit status."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import msgspec
import pytest

from ttsconform.fixtures.errors import InputError
from ttsconform.suites.api import RunConfig
from ttsconform.suites.plugin.project_collection import PROJECT_TABLE_KEY
from ttsconform.suites.plugin.run_requirements import list_unmet_requirements
from ttsconform.suites.plugin.terminal_summary import write_terminal_summary
from ttsconform.suites.results.file_names import RESULTS_FILE_NAME
from ttsconform.suites.results.run_status import list_run_failures
from ttsconform.suites.results.schema import BackendInfo, Result
from ttsconform.suites.results.writer import ResultsWriter, create_run
from ttsconform.suites.run_options import DEFAULT_OUTPUT_DIRECTORY

RESULT_ATTRIBUTE = "ttsconform_result"
CONFORMANCE_NODE_ID = re.compile(
    r"(test_conformance\.py|pyproject\.toml)::test_(op|whole)\[(?P<parameters>.+)\]"
)
INTERRUPTED_STATUS = 130
NO_FAILURE_STATUSES = (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)


class TestId(NamedTuple):
    """The backend and the case of a conformance test."""

    backend_name: str
    case_id: str


@contextmanager
def _convert_input_errors() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise pytest.UsageError(str(error)) from None


class ResultReporter:
    """The plugin object that owns `results.json`."""

    NAME = "ttsconform-reporter"

    def __init__(self, run_config: RunConfig) -> None:
        self.run_config = run_config
        self.output_directory = run_config.options.output_directory or DEFAULT_OUTPUT_DIRECTORY
        self.writer: ResultsWriter | None = None  # stays None in a session with no conformance test
        self._was_interrupted = False
        self._is_empty_run = False
        self._other_failure_count = 0

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        test = self._parse_node_id(nodeid)
        if not test:
            return
        writer = self._open_writer()
        writer.run.running.append(test)
        is_gpu = any(info.name == test.backend_name and info.kind == "gpu" for info in writer.run.backends)
        with _convert_input_errors():
            writer.save_run(durable=is_gpu)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        test = self._parse_node_id(report.nodeid)
        if not test and report.failed:
            self._other_failure_count += 1
        if not (self.writer and test):
            return
        run = self.writer.run
        if encoded_result := vars(report).pop(RESULT_ATTRIBUTE, None):
            result, info = msgspec.json.decode(encoded_result, type=tuple[Result, BackendInfo])
            run.running.remove(test)
            run.backends = list({known.name: known for known in (*run.backends, info)}.values())
            vars(report)["is_backend_absent"] = bool(info.unavailable) and report.skipped
            with _convert_input_errors():
                self.writer.add_result(result)
        elif report.failed:
            run.problems.append(f"{test.backend_name}: ttsconform itself failed on {test.case_id}")

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str] | None:
        """Print no progress letter for an absent backend, which gets one line in the summary."""
        return ("skipped", "", "") if getattr(report, "is_backend_absent", False) else None

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self._was_interrupted = excinfo.type is KeyboardInterrupt  # `pytest.exit` calls this hook too

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        is_complete = session.exitstatus in (*NO_FAILURE_STATUSES, pytest.ExitCode.TESTS_FAILED)
        if self._was_interrupted:
            session.exitstatus = INTERRUPTED_STATUS
        options = self.run_config.options
        is_empty = session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED
        is_project = PROJECT_TABLE_KEY in session.config.stash  # its pytest status stays as it is
        if is_empty and not is_project and (options.output_directory or options.required_names):
            self._record_empty_run(session)
        if not self.writer:
            return
        run = self.writer.run
        run.finished = is_complete and not (session.shouldfail or session.shouldstop)
        run.problems += list_unmet_requirements(run, self.run_config)
        try:
            self.writer.save_run()
        except InputError as error:
            run.problems.append(str(error))
        if list_run_failures(run) and session.exitstatus in NO_FAILURE_STATUSES:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self.writer:
            write_terminal_summary(terminalreporter, self.writer, self.run_config, self._other_failure_count)
        elif self._is_empty_run:
            message = (
                f"RED: no case was selected, so nothing was tested; {self.output_directory} is unchanged"
            )
            terminalreporter.line(message, red=True)

    def pytest_unconfigure(self) -> None:
        if self.writer:
            self.writer.close()

    def _record_empty_run(self, session: pytest.Session) -> None:
        """Fail a run that selected no case. It is written only where it would replace no results."""
        self._is_empty_run = True
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
        if not (self.output_directory / RESULTS_FILE_NAME).exists():
            with suppress(pytest.UsageError):  # the run has failed already
                self._open_writer()

    def _open_writer(self) -> ResultsWriter:
        if not self.writer:
            run = create_run()
            run.tier = self.run_config.options.tier_name
            run.goldens = self.run_config.describe_goldens()
            run.offered_backends = self.run_config.offered_names
            run.skips_timing = self.run_config.options.skips_timing
            with _convert_input_errors():
                self.writer = ResultsWriter(self.output_directory, run)
        return self.writer

    def _parse_node_id(self, node_id: str) -> TestId | None:
        match = CONFORMANCE_NODE_ID.search(node_id)
        if not match:
            return None
        parameters = match["parameters"]
        names = [backend.name for backend in self.run_config.backends]  # a label may contain a slash
        matching_names = [name for name in names if parameters.startswith(f"{name}/")]
        backend_name = max(matching_names, key=len, default=parameters.partition("/")[0])
        return TestId(backend_name, parameters.removeprefix(f"{backend_name}/"))
