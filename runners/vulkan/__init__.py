"""The Vulkan runner: the project's own compute shaders, for any Vulkan 1.1 device. See docs/vulkan.md."""

from ttsconform.runners.protocol import Runner, Unavailable


def create(index: int | None = None) -> Runner:
    """Create a runner on the Vulkan device `index`. By default, prefer a GPU to a software device."""
    try:
        # Importing the binding opens the Vulkan loader, which may be absent.
        from ttsconform.runners.vulkan.device import VulkanDevice
    except OSError as error:
        raise Unavailable(
            "No Vulkan loader was found. Install your GPU's driver; on Debian or Ubuntu, libvulkan1 and "
            "mesa-vulkan-drivers; on macOS, the Vulkan SDK with MoltenVK."
        ) from error
    from ttsconform.runners.vulkan.runner import VulkanRunner

    return VulkanRunner(VulkanDevice(index))
