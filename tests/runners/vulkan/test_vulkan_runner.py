"""Resource lifetimes and error reporting of the Vulkan runner."""

from contextlib import closing
from dataclasses import replace

import psutil
import pytest
from helpers.op_samples import build_node_graph, build_sample_graph
from helpers.vulkan_checks import run_graph
from helpers.vulkan_graphs import build_decoder_layer

from ttsconform.fixtures.ops.schemas import OPS
from ttsconform.runners.protocol import DeviceLost, TooLarge, Unavailable, Unsupported
from ttsconform.runners.vulkan import create
from ttsconform.runners.vulkan.lowering import LOWERINGS


def test_close_frees_program_memory(runner):
    graph = build_node_graph("scale", [(8, 2**18)], factor=2)
    resident_bytes = []
    for _ in range(30):
        runner.load(graph, {}).close()
        resident_bytes.append(psutil.Process().memory_info().rss)
    assert resident_bytes[-1] - resident_bytes[5] < 2**26  # a leak would be six times this


def test_every_vulkan_object_is_destroyed(runner):
    # The validation layers report each object that outlives its device.
    with closing(create()) as second_runner:
        run_graph(second_runner, build_decoder_layer(1))
        with pytest.raises(KeyError):
            second_runner.load(build_decoder_layer(1), {})


def test_quantized_weight_is_unsupported(runner):
    graph = build_node_graph("linear", [(1, 32), (4, 32)]).with_weight_type("q8_0")
    with pytest.raises(Unsupported, match="q8_0"):
        runner.load(graph, {})


@pytest.mark.parametrize("op", ["tanh", "linear"])
def test_op_without_lowering_is_unsupported(runner, monkeypatch, op):
    monkeypatch.delitem(LOWERINGS, op)
    with pytest.raises(Unsupported, match=rf"{op}.*no lowering"):
        runner.load(build_sample_graph(op, seed=0), {})


def test_multi_output_op_without_lowering_is_unsupported(runner, monkeypatch):
    schema = replace(OPS["tanh"], name="two_outputs", extra_shape_rules=(OPS["tanh"].shape_rule,))
    monkeypatch.setitem(OPS, schema.name, schema)
    graph = build_node_graph(schema.name, [(2, 8)])
    assert [graph.specs[name].shape for name in graph.outputs] == [(2, 8), (2, 8)]
    with pytest.raises(Unsupported, match=r"two_outputs.*no lowering"):
        runner.load(graph, {})


def test_oversized_tensor_raises_too_large(runner):
    with pytest.raises(TooLarge):
        runner.load(build_node_graph("tanh", [(2**10, 2**26)]), {})


def test_unknown_device_index_is_unavailable(runner):
    with pytest.raises(Unavailable, match="no Vulkan device 99"):
        create(99)


@pytest.mark.parametrize(
    ("function_name", "driver_error_name", "expected_error"),
    [
        ("vkAllocateMemory", "VkErrorOutOfDeviceMemory", TooLarge),
        ("vkCreateFence", "VkErrorDeviceLost", DeviceLost),
    ],
)
def test_driver_errors_are_translated(runner, monkeypatch, function_name, driver_error_name, expected_error):
    import vulkan

    def raise_driver_error(*_):
        raise getattr(vulkan, driver_error_name)

    monkeypatch.setattr(vulkan, function_name, raise_driver_error)
    with pytest.raises(expected_error):
        run_graph(runner, build_sample_graph("tanh", seed=0))


def test_missing_driver_error_names_package_to_install(runner, monkeypatch, tmp_path):
    for name in ("VK_DRIVER_FILES", "VK_ICD_FILENAMES"):
        monkeypatch.setenv(name, str(tmp_path / "none.json"))
    with pytest.raises(Unavailable, match="mesa-vulkan-drivers"):
        create()
