"""The Jinja2 configuration that the dashboard and the summary share."""

from collections.abc import Callable

from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape

from ttsconform.suites.results.baseline import CHANGE_TITLES
from ttsconform.suites.results.upgrade_report import format_change
from ttsconform.tools.report.classification import STATUS_ICONS
from ttsconform.tools.report.formatting import format_count, format_number, join_unique


def create_environment(finalize: Callable[[object], object] | None = None) -> Environment:
    """Create the template environment. `finalize` transforms each value before it is printed."""
    environment = Environment(
        loader=PackageLoader("ttsconform.tools.report"),
        autoescape=select_autoescape(["html"]),
        finalize=finalize,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals["status_icons"] = STATUS_ICONS
    environment.globals["change_titles"] = CHANGE_TITLES
    environment.filters |= {
        "format_change": format_change,
        "format_count": format_count,
        "format_number": format_number,
        "join_unique": join_unique,
    }
    return environment
