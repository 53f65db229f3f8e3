"""Faults that return no output: crashes, hangs, fallbacks and device loss."""

import os
import time
from typing import Any, NoReturn

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.runners.protocol import DeviceLost, Fallback
from ttsconform.suites.cases.probes import GRID_LIMIT
from ttsconform.tools.scorecard.variant import EngineVariant

SIGABRT_EXIT_STATUS = 134


def abort_process(*inputs: Array, **attrs: Any) -> NoReturn:
    """Exit with the status of a failed assertion, but without a core file."""
    os._exit(SIGABRT_EXIT_STATUS)


def _raise_fallback(*inputs: Array, **attrs: Any) -> NoReturn:
    raise Fallback("views of the groups are not contiguous, so the node moved to another device")


def _sleep_past_timeout(*inputs: Array, **attrs: Any) -> NoReturn:
    time.sleep(30)
    raise RuntimeError("the supervisor did not kill the worker within 30 s")


def _raise_device_lost(*inputs: Array, **attrs: Any) -> NoReturn:
    raise DeviceLost("the driver reset the device")


FAULTS = (
    EngineVariant(
        "launch-abort",
        "it aborts on more than 65,535 samples",
        {"conv1d": abort_process},
        node_filter=lambda graph, node: graph.specs[node.output].shape[-1] > GRID_LIMIT,
        expected_verdicts=("crash",),
    ),
    EngineVariant(
        "missing-kernel",
        "it aborts on a quantized table",
        {"embedding": abort_process},
        weight_type="q8_0",
        expected_verdicts=("crash",),
    ),
    EngineVariant(
        "grouped-fallback",
        "a grouped convolution falls back to another device",
        {"conv1d": _raise_fallback},
        node_filter=lambda graph, node: node.attrs["groups"] > 1,
        expected_verdicts=("fallback",),
    ),
    EngineVariant(
        "reset", "it loses the device", {"gelu": _raise_device_lost}, expected_verdicts=("device-lost",)
    ),
    EngineVariant(
        "deadlock", "it does not return", {"clamp": _sleep_past_timeout}, expected_verdicts=("hang",)
    ),
)
