"""`[tool.ttsconform]` as users write it."""

import pytest

from ttsconform.fixtures.errors import InputError
from ttsconform.suites.plugin.options import FIELDS_BY_DESTINATION, merge_options
from ttsconform.suites.plugin.project_table import find_project_table


def read_table(directory, text, **arguments):
    content = f"[tool.ttsconform]\n{text}\n".replace("\n", "\r\n").encode("utf-8-sig")
    (directory / "pyproject.toml").write_bytes(content)
    return merge_options(
        dict.fromkeys(FIELDS_BY_DESTINATION) | arguments, find_project_table(directory / "tests")
    )


def test_paths_are_relative_to_the_file_and_arguments_take_precedence(tmp_path):
    text = 'backend = "vulkan"\ntier = "full"\nggml-lib = ["old=a", "b"]\nno_timing = true\nwatchdog = 2'
    options = read_table(tmp_path, text, tier="smoke")
    assert (options.backend_names, options.tier_name, options.skips_timing) == (("vulkan",), "smoke", True)
    assert options.ggml_libraries == (f"old={tmp_path / 'a'}", str(tmp_path / "b"))
    assert (options.watchdog_seconds, options.output_directory) == (2, tmp_path / "ttsconform-results")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('bakend = ["x"]', "'bakend'"),
        ('tier = "huge"', "huge"),
        ("watchdog = -1", "positive"),
        ("=", "cannot read"),
    ],
)
def test_a_bad_table_names_the_cause(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        read_table(tmp_path, text)
