"""The Vulkan runner's guard regions, with a real shader that writes out of bounds."""

import os
from contextlib import nullcontext

import pytest
from helpers.cli_runner import TESTS_DIRECTORY
from helpers.op_samples import build_node_graph

from ttsconform.fixtures.ops.seeding import create_seeded_sources
from ttsconform.runners.backends import Backend
from ttsconform.runners.isolation.process import WorkerFailure
from ttsconform.runners.isolation.supervisor import Supervisor


def is_out_of_bounds_verdict(failure):
    return failure.verdict == "wrong" and str(failure).endswith("out of bounds, past the end of y")


@pytest.mark.usefixtures("module_runner")  # skips without a device
@pytest.mark.parametrize("extra_element_count", [0, 1])
def test_only_out_of_bounds_write_is_wrong(monkeypatch, extra_element_count):
    monkeypatch.setenv("PYTHONPATH", str(TESTS_DIRECTORY), prepend=os.pathsep)
    backend = Backend(
        "overrun",
        "helpers.vulkan_overrun:create_overrunning_runner",
        family="vulkan",
        options={"extra_element_count": extra_element_count},
    )
    graph = build_node_graph("scale", [(2, 64)], factor=2)
    supervisor = Supervisor(backend, timeout_seconds=60)
    expects_failure = pytest.raises(WorkerFailure, check=is_out_of_bounds_verdict)
    try:
        supervisor.load(graph, create_seeded_sources(graph), "")
        with expects_failure if extra_element_count else nullcontext():
            supervisor.run()
    finally:
        supervisor.stop()
