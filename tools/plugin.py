"""The suite's pytest plugin, extended to write the dashboard when the session ends."""

import pytest

from ttsconform.fixtures.errors import InputError
from ttsconform.suites.plugin.result_reporter import ResultReporter
from ttsconform.suites.results.file_names import DASHBOARD_FILE_NAME

pytest_plugins = ["ttsconform.suites.plugin.hooks"]


@pytest.hookimpl(trylast=True)
def pytest_sessionfinish(session: pytest.Session) -> None:
    reporter = session.config.pluginmanager.get_plugin(ResultReporter.NAME)
    if isinstance(reporter, ResultReporter) and reporter.writer:
        from ttsconform.tools.report import write_report  # only a run that reports needs Jinja2

        try:
            write_report([reporter.writer.run], reporter.output_directory, reporter.run_config.baseline)
        except InputError as error:
            pytest.exit(str(error), returncode=2)


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter, config: pytest.Config) -> None:
    reporter = config.pluginmanager.get_plugin(ResultReporter.NAME)
    if isinstance(reporter, ResultReporter) and reporter.writer:
        terminalreporter.line(f"Dashboard: {reporter.output_directory / DASHBOARD_FILE_NAME}")
