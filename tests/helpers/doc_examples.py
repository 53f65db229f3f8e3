"""Runs the code blocks of a documentation page."""

import os
import re
import subprocess
import sys
from pathlib import Path

from helpers.cli_runner import CommandResult

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"
INTERPRETER_COMMANDS = {"python": [sys.executable, "-c"], "sh": ["sh", "-ec"]}


def list_code_blocks(page, heading):
    """Return the language and text of each fenced block under a second-level heading."""
    sections = re.split(r"^## ", (DOCS_DIRECTORY / page).read_text("utf-8"), flags=re.MULTILINE)
    (section,) = (text for text in sections if text.startswith(f"{heading}\n"))
    return re.findall(r"^```(\w+)\n(.*?)^```", section, re.MULTILINE | re.DOTALL)


def run_example(directory, page, heading, transform=str):
    """Run a section's `python` and `sh` blocks in order, and return the last one's result.

    `transform` rewrites a block before it runs. Each line of a `text` block must occur in the preceding
    block's output, where `...` matches anything.
    """
    search_path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    result = None
    for language, text in list_code_blocks(page, heading):
        if language == "text":
            for line in text.splitlines():
                pattern = ".*".join(map(re.escape, line.split("...")))
                assert re.search(pattern, result.output), (line, result.output)
            continue
        assert result is None or result.exit_status == 0, result.output
        process = subprocess.run(
            [*INTERPRETER_COMMANDS[language], transform(text)],
            cwd=directory,
            env=os.environ | {"PATH": search_path},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
        )
        result = CommandResult(process.returncode, process.stdout, directory)
    return result
