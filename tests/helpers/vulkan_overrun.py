"""The Vulkan runner with a fault injected: its kernels process more elements than their tensors have."""

from ttsconform.runners.vulkan import create
from ttsconform.runners.vulkan.lowering.lowered_graph import LoweredGraph


def create_overrunning_runner(extra_element_count):
    """Patch the lowering in this worker process, and return a runner."""
    add_launch = LoweredGraph.add_launch

    def add_overrunning_launch(lowered, node, kernel, views, *, group_count, parameters):
        # The bindings grow too, because a driver may discard accesses outside them.
        views = {name: view._replace(stop=view.stop + extra_element_count) for name, view in views.items()}
        parameters = parameters | {"element_count": parameters["element_count"] + extra_element_count}
        add_launch(lowered, node, kernel, views, group_count=group_count + 1, parameters=parameters)

    LoweredGraph.add_launch = add_overrunning_launch
    return create()
