"""Writes a report's files."""

from pathlib import Path

from ttsconform.suites.results.file_names import DASHBOARD_FILE_NAME, JUNIT_FILE_NAME, SUMMARY_FILE_NAME
from ttsconform.suites.results.output_directory import write_file
from ttsconform.tools.report.dashboard import render_dashboard
from ttsconform.tools.report.junit import render_junit
from ttsconform.tools.report.overview import Overview
from ttsconform.tools.report.summary import render_summary


def write_report_files(overview: Overview, output_directory: Path) -> None:
    """Write the dashboard, the JUnit file and the summary of `overview` into `output_directory`."""
    write_file(output_directory / DASHBOARD_FILE_NAME, render_dashboard(overview).encode())
    write_file(output_directory / JUNIT_FILE_NAME, render_junit(overview))
    write_file(output_directory / SUMMARY_FILE_NAME, render_summary(overview).encode())
