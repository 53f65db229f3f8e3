"""The entry point that pytest loads in every project. It loads the suite only for one that opted in."""

import pytest

from ttsconform.fixtures.errors import InputError
from ttsconform.suites.plugin.project_collection import PROJECT_TABLE_KEY
from ttsconform.suites.plugin.project_table import find_project_table


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config, args: list[str]) -> None:
    try:
        table = find_project_table(early_config.rootpath)
    except InputError as error:
        raise pytest.UsageError(str(error)) from None
    if table:
        early_config.stash[PROJECT_TABLE_KEY] = table
    if table or any(argument.startswith("ttsconform.suites") for argument in args):
        early_config.pluginmanager.import_plugin("ttsconform.tools.plugin")
