import my_engine

from ttsconform.suites.api import assert_conforms


def test_snake():
    assert_conforms("snake", my_engine.snake)
