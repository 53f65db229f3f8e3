"""The report of one or more runs: the dashboard, the JUnit file and the Markdown summary."""

from collections.abc import Sequence
from pathlib import Path

from ttsconform.suites.results.schema import Run


def write_report(runs: Sequence[Run], output_directory: Path, baseline: Run | None = None) -> None:
    """Write the report of `runs` into `output_directory`, comparing them with `baseline` if given."""
    # Imported here, so that importing another module of this package does not load Jinja2.
    from ttsconform.tools.report.output_files import write_report_files
    from ttsconform.tools.report.overview import build_overview

    write_report_files(build_overview(runs, baseline), output_directory)
