"""A leak is growth above the limit in every round, in one kind of memory."""

import pytest

from ttsconform.runners.protocol import MemoryUsage
from ttsconform.suites.checks.memory_check import KIB, MIB, describe_leak, list_growing_memory_kinds


def build_samples(host_mib, device_mib):
    return [MemoryUsage(host * MIB, device * MIB) for host, device in zip(host_mib, device_mib, strict=True)]


@pytest.mark.parametrize(
    ("host_mib", "device_mib", "expected_kinds"),
    [
        ([10, 12, 14], [0, 0, 0], ["host"]),
        ([10, 10, 10], [0, 2, 4], ["device"]),
        ([10, 12, 14], [0, 2, 4], ["host", "device"]),
        ([10, 11, 12], [0, 0, 0], []),  # exactly at the limit
        ([10, 50, 50], [0, 0, 0], []),  # a pool that grows once
        ([10, 12, 12], [0, 0, 2], []),  # each kind grows in a different round
    ],
)
def test_only_growth_in_every_round_counts(host_mib, device_mib, expected_kinds):
    samples = build_samples(host_mib, device_mib)
    assert list_growing_memory_kinds(samples, max_round_growth_bytes=MIB) == expected_kinds


def test_leak_message_gives_growth_per_iteration_and_limit():
    samples = build_samples([10, 12, 14], [0, 0, 0])
    assert describe_leak(samples, "host", iteration_count=16, unit="call", max_growth_bytes=8 * KIB) == (
        "host memory grows by 128 KiB per call, in each of 2 rounds of 16: from 10.0 to 14.0 MiB. "
        "The limit is 8 KiB"
    )
