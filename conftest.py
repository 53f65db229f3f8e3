from ttsconform.suites.plugin.options import OPTION_PREFIX, add_options

pytest_plugins = ["ttsconform.tools.plugin"]


def pytest_addoption(parser):
    """In this repository the suite's options need no prefix: no other option can collide with them."""
    add_options(parser.getgroup("ttsconform").addoption, destination_prefix=OPTION_PREFIX)
