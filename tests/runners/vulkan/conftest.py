"""Fixtures that open the default Vulkan device, under the validation layers if they are installed."""

from contextlib import closing
from dataclasses import replace

import pytest
from helpers.vulkan_checks import TRAIT_OVERRIDES
from helpers.vulkan_layers import VALIDATION_ENVIRONMENT, assert_no_validation_messages, has_validation_layers

from ttsconform.runners.protocol import Unavailable
from ttsconform.runners.vulkan import create


@pytest.fixture(scope="module")
def module_runner():
    """A runner that the tests of a module share, so that they reuse its compiled pipelines."""
    with pytest.MonkeyPatch.context() as patch:
        try:
            create().close()
        except Unavailable as error:
            pytest.skip(str(error))
        if has_validation_layers():
            for name, value in VALIDATION_ENVIRONMENT.items():
                patch.setenv(name, value)
        with closing(create()) as runner:
            yield runner


@pytest.fixture
def runner(module_runner, capfd):
    """The runner with its device's own traits. A validation message fails the test."""
    module_runner.traits = module_runner.device.traits
    yield module_runner
    assert_no_validation_messages(capfd)


@pytest.fixture(params=TRAIT_OVERRIDES)
def emulating_runner(runner, request):
    """The runner with each of TRAIT_OVERRIDES in turn."""
    runner.traits = replace(runner.traits, **TRAIT_OVERRIDES[request.param])
    return runner
