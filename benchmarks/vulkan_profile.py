"""Profile the Vulkan runner: take a device timestamp at each barrier, and sum the times by kernel."""

import argparse
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from itertools import pairwise
from typing import cast

import numpy as np
import vulkan as vk
from vulkan_cases import CASES, load_seeded_program, run_program

from ttsconform.runners.vulkan.commands import record_and_submit
from ttsconform.runners.vulkan.device import VulkanDevice
from ttsconform.runners.vulkan.program import VulkanProgram
from ttsconform.runners.vulkan.runner import VulkanRunner
from ttsconform.runners.vulkan.schedule import Dispatch

SIZE_PARAMETERS = ("output_count", "input_count", "column_count", "tap_count", "key_count", "element_count")

type Phase = Sequence[Dispatch]  # the dispatches between two barriers


def _split_into_phases(submission: Sequence[Dispatch]) -> list[Phase]:
    starts = [index for index, dispatch in enumerate(submission) if dispatch.needs_barrier or index == 0]
    return [submission[start:stop] for start, stop in pairwise([*starts, len(submission)])]


def _measure_phase_seconds(
    device: VulkanDevice, program: VulkanProgram, phases: Sequence[Phase]
) -> list[float]:
    query_count = len(phases) + 1
    pool_info = vk.VkQueryPoolCreateInfo(queryType=vk.VK_QUERY_TYPE_TIMESTAMP, queryCount=query_count)
    pool = vk.vkCreateQueryPool(device.handle, pool_info, None)
    with record_and_submit(device) as command_buffer:
        vk.vkCmdResetQueryPool(command_buffer, pool, 0, query_count)
        for index, phase in enumerate([[], *phases]):
            program.record_dispatches(command_buffer, phase)
            vk.vkCmdWriteTimestamp(command_buffer, vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, pool, index)
    ticks = np.zeros(query_count, np.uint64)
    flags = vk.VK_QUERY_RESULT_64_BIT | vk.VK_QUERY_RESULT_WAIT_BIT
    data = vk.ffi.from_buffer(ticks)
    vk.vkGetQueryPoolResults(device.handle, pool, 0, query_count, ticks.nbytes, data, ticks.itemsize, flags)
    vk.vkDestroyQueryPool(device.handle, pool, None)
    return list(np.diff(ticks) * device.properties.limits.timestampPeriod * 1e-9)


def _describe_dispatch(dispatch: Dispatch) -> str:
    kernel = dispatch.launch.kernel
    parameters = dispatch.launch.parameters
    constants = dict(kernel.constants)
    fields = [kernel.shader_name.split(".")[0]]
    if "TILE_OUTPUTS" in constants:
        fields.append(f"{constants['TILE_OUTPUTS']}x{constants['TILE_COLUMNS']}")
    if parameters.get("split_count", 1) > 1:
        fields.append(f"in {parameters['split_count']}")
    sizes = [parameters[name] for name in SIZE_PARAMETERS if name in parameters]
    if sizes:
        fields.append(str(sizes))
    return " ".join(fields)


def print_profile(device: VulkanDevice, program: VulkanProgram, line_count: int) -> None:
    """Print the total time of `program`, and its `line_count` most expensive kinds of phase."""
    durations_by_label: dict[str, list[float]] = defaultdict(list)
    run_program(program)
    for submission in program.submissions:
        phases = _split_into_phases(submission)
        for phase, seconds in zip(phases, _measure_phase_seconds(device, program, phases), strict=True):
            label = " + ".join(dict.fromkeys(map(_describe_dispatch, phase)))
            durations_by_label[label].append(seconds)
    total_seconds = sum(map(sum, durations_by_label.values()))
    phase_count = sum(map(len, durations_by_label.values()))
    print(f"{1e3 * total_seconds:9.3f} ms in {phase_count} phases")
    for label, durations in sorted(durations_by_label.items(), key=lambda item: -sum(item[1]))[:line_count]:
        mean_microseconds = 1e6 * np.mean(durations)
        print(f"{1e3 * sum(durations):9.3f} ms = {len(durations):3} x {mean_microseconds:8.1f} us  {label}")


def main() -> None:
    """Profile the case that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case_name", choices=CASES, metavar="WORK", help="a name from the table")
    parser.add_argument("--weights", choices=["f32", "f16", "bf16"], default="f32")
    parser.add_argument("--lines", type=int, default=20)
    options = parser.parse_args()
    runner = VulkanRunner(VulkanDevice(None))
    graph = CASES[options.case_name]().with_weight_type(options.weights)
    with closing(load_seeded_program(runner, graph)) as program:
        print_profile(runner.device, cast(VulkanProgram, program), options.lines)


if __name__ == "__main__":
    main()
