"""The Vulkan validation layers, with their synchronization checks."""

from ttsconform.runners.protocol import Unavailable
from ttsconform.runners.vulkan import create

LAYER_NAME = "VK_LAYER_KHRONOS_validation"
VALIDATION_ENVIRONMENT = {
    "VK_INSTANCE_LAYERS": LAYER_NAME,
    "VK_LAYER_ENABLES": "VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT",
    # Without this, newer layers ignore the accesses of dispatches.
    "VK_KHRONOS_VALIDATION_SYNCVAL_SHADER_ACCESSES_HEURISTIC": "true",
}


def has_validation_layers():
    """Return whether a Vulkan device and the validation layers are both available."""
    try:
        create().close()
    except Unavailable:
        return False
    import vulkan

    return any(layer.layerName == LAYER_NAME for layer in vulkan.vkEnumerateInstanceLayerProperties())


def assert_no_validation_messages(capfd):
    """Assert that the layers wrote nothing to stdout since `capfd` was last read."""
    stdout = capfd.readouterr().out
    assert "Validation" not in stdout, stdout
