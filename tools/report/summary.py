"""Renders the Markdown summary, for a CI job's page or a bug report."""

import html
import re

from ttsconform.tools.report.overview import Overview
from ttsconform.tools.report.templating import create_environment

MAX_VALUE_LENGTH = 600  # characters; a GitHub comment holds 65,536 in all
MARKDOWN_SYNTAX = re.compile(r"[\\`*|~#$]|\](?=[(\[:])|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.|^[-+=\[]")
WHITESPACE_OR_CONTROL = re.compile(r"[\x00-\x20\x7f-\x9f\u2028\u2029]+")


class _EscapedMarkdown(str):
    """Text that needs no further escaping."""


class _MarkdownEscaper:
    """Converts values to inert Markdown."""

    def escape_text(self, value: object) -> str:
        """Return `value` as plain text that contains no markup and mentions no user."""
        if isinstance(value, _EscapedMarkdown):
            return value
        text = html.escape(self._format_line(value), quote=False)
        text = MARKDOWN_SYNTAX.sub(r"\\\g<0>", text)
        text = re.sub(r"^(\d+)([.)])(?= |$)", r"\1\\\2", text)  # prevents a numbered list
        return re.sub(r"(?<!\w)@", "@&#8288;", text)  # a word joiner prevents an @-mention

    def format_code(self, value: object) -> _EscapedMarkdown:
        """Return `value` as inline code."""
        text = self._format_line(value)
        if re.fullmatch(r"[^`<>|]+", text):
            return _EscapedMarkdown(f"`{text}`")
        return _EscapedMarkdown(f"<code>{self.escape_text(value)}</code>")

    def _format_line(self, value: object) -> str:
        text = WHITESPACE_OR_CONTROL.sub(" ", str(value)).strip()
        return text if len(text) <= MAX_VALUE_LENGTH else text[:MAX_VALUE_LENGTH] + "…"


def render_summary(overview: Overview) -> str:
    """Render `overview` as Markdown."""
    escaper = _MarkdownEscaper()
    # Every value that the template prints is escaped, as autoescaping does for HTML.
    environment = create_environment(finalize=escaper.escape_text)
    environment.filters["format_code"] = escaper.format_code
    return environment.get_template("summary.md.jinja").render(overview=overview)
