"""Select a Vulkan device, query its traits and open it."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import vulkan as vk

from ttsconform.runners.cores import list_usable_cores
from ttsconform.runners.protocol import DeviceLost, TooLarge, Unavailable
from ttsconform.runners.vulkan.shader import BINDING_COUNT
from ttsconform.runners.vulkan.traits import DeviceKind, VulkanTraits

type Handle = Any  # the binding's handles and structures are untyped

_DRIVER_HINT = (
    "Install your GPU's Vulkan driver, or a software one: mesa-vulkan-drivers on Debian or Ubuntu. "
    "On macOS, install MoltenVK."
)
_DEVICE_KINDS: dict[int, DeviceKind] = {
    vk.VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU: "discrete",
    vk.VK_PHYSICAL_DEVICE_TYPE_CPU: "software",
}
_KIND_PREFERENCE = ("discrete", "integrated", "software")
_PORTABILITY_EXTENSION = "VK_KHR_portability_enumeration"
_PORTABILITY_SUBSET_EXTENSION = "VK_KHR_portability_subset"
_SIZE_CONTROL_EXTENSION = "VK_EXT_subgroup_size_control"
_MATRIX_EXTENSION = "VK_KHR_cooperative_matrix"
_BFLOAT16_EXTENSION = "VK_KHR_shader_bfloat16"
_BFLOAT16_ENUM_VALUE = 1000141000  # both the sType of its feature structure and its component type


@contextmanager
def translate_driver_errors() -> Iterator[None]:
    """Re-raise the driver's out-of-memory errors as TooLarge, and a lost device as DeviceLost."""
    try:
        yield
    except (vk.VkErrorOutOfDeviceMemory, vk.VkErrorOutOfHostMemory, vk.VkErrorTooManyObjects) as error:
        raise TooLarge(f"the Vulkan driver ran out of memory ({type(error).__name__})") from error
    except vk.VkErrorDeviceLost as error:
        raise DeviceLost("the Vulkan driver returned VK_ERROR_DEVICE_LOST") from error


class VulkanDevice:
    """A logical device with one compute queue. `index` selects the physical device; None is the default."""

    def __init__(self, index: int | None) -> None:
        try:
            self._instance = _create_instance()
            physical_devices = vk.vkEnumeratePhysicalDevices(self._instance)
            self._physical_device = _select_physical_device(physical_devices, index)
            self._create_logical_device()
        except vk.VkError as error:
            raise Unavailable(
                f"No Vulkan driver could start ({type(error).__name__}). {_DRIVER_HINT}"
            ) from error

    def close(self) -> None:
        """Destroy the device and its instance."""
        vk.vkDestroyDevice(self.handle, None)
        vk.vkDestroyInstance(self._instance, None)

    def _create_logical_device(self) -> None:
        self.properties = vk.vkGetPhysicalDeviceProperties(self._physical_device)
        self.memory_properties = vk.vkGetPhysicalDeviceMemoryProperties(self._physical_device)
        extensions = vk.vkEnumerateDeviceExtensionProperties(self._physical_device, None)
        self._supported_extensions = {extension.extensionName for extension in extensions}
        self._enabled_extensions = self._supported_extensions & {_PORTABILITY_SUBSET_EXTENSION}
        self._enabled_features: list[Handle] = []
        self.name = str(self.properties.deviceName)
        self.driver_description = self._describe_driver()
        self.traits = self._query_traits()
        self.queue_family_index = _select_queue_family(self._physical_device)
        for feature, next_feature in pairwise(self._enabled_features):
            feature.pNext = vk.ffi.addressof(next_feature)
        queue_info = vk.VkDeviceQueueCreateInfo(
            queueFamilyIndex=self.queue_family_index, pQueuePriorities=[1.0]
        )
        device_info = vk.VkDeviceCreateInfo(
            pNext=self._enabled_features[0] if self._enabled_features else None,
            pQueueCreateInfos=[queue_info],
            pEnabledFeatures=vk.VkPhysicalDeviceFeatures(shaderInt64=self.traits.uses_wide_loads),
            ppEnabledExtensionNames=sorted(self._enabled_extensions),
        )
        self.handle = vk.vkCreateDevice(self._physical_device, device_info, None)
        self.queue = vk.vkGetDeviceQueue(self.handle, self.queue_family_index, 0)

    def _query_properties(self, structure: Handle) -> Handle:
        query = vk.VkPhysicalDeviceProperties2(pNext=structure)
        vk.vkGetPhysicalDeviceProperties2(self._physical_device, vk.ffi.addressof(query))
        return structure

    def _query_features(self, structure: Handle) -> Handle:
        query = vk.VkPhysicalDeviceFeatures2(pNext=structure)
        vk.vkGetPhysicalDeviceFeatures2(self._physical_device, vk.ffi.addressof(query))
        return structure

    def _describe_driver(self) -> str:
        if "VK_KHR_driver_properties" not in self._supported_extensions:
            return f"version {self.properties.driverVersion:#x}"
        driver = self._query_properties(vk.VkPhysicalDeviceDriverProperties())
        return " ".join(vk.ffi.string(text).decode() for text in (driver.driverName, driver.driverInfo))

    def _query_traits(self) -> VulkanTraits:
        """Query the traits, and enable the extensions and features that they depend on."""
        limits = self.properties.limits
        if self.properties.apiVersion < vk.VK_MAKE_VERSION(1, 1, 0):
            raise Unavailable(f"{self.name} has only Vulkan 1.0, and 1.1 is required. Update its driver.")
        if limits.maxPerStageDescriptorStorageBuffers < BINDING_COUNT:
            raise Unavailable(f"{self.name} cannot bind the required {BINDING_COUNT} storage buffers.")
        kind = _get_device_kind(self._physical_device)
        memory = self.memory_properties
        heaps = [memory.memoryHeaps[index] for index in range(memory.memoryHeapCount)]
        has_int64 = bool(vk.vkGetPhysicalDeviceFeatures(self._physical_device).shaderInt64)
        subgroup_size = self._enable_subgroups()
        matrix_shapes = self._enable_cooperative_matrices() if subgroup_size > 1 else {}
        return VulkanTraits(
            kind=kind,
            processor_count=self._count_processors(kind),
            max_group_count=limits.maxComputeWorkGroupCount[0],
            max_thread_count=min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0]),
            shared_memory_bytes=limits.maxComputeSharedMemorySize,
            max_binding_bytes=min(limits.maxStorageBufferRange, 2**31),
            binding_alignment_bytes=max(limits.minStorageBufferOffsetAlignment, 16),
            max_allocation_bytes=self._query_max_allocation_bytes(),
            heap_bytes=max(heap.size for heap in heaps if heap.flags & vk.VK_MEMORY_HEAP_DEVICE_LOCAL_BIT),
            subgroup_size=subgroup_size,
            uses_wide_loads=kind == "software" and has_int64,
            matrix_shapes=matrix_shapes,
        )

    def _query_max_allocation_bytes(self) -> int:
        maintenance3 = self._query_properties(vk.VkPhysicalDeviceMaintenance3Properties())
        if "VK_KHR_maintenance4" not in self._supported_extensions:
            return int(maintenance3.maxMemoryAllocationSize)
        maintenance4 = self._query_properties(vk.VkPhysicalDeviceMaintenance4Properties())
        return int(min(maintenance3.maxMemoryAllocationSize, maintenance4.maxBufferSize))

    def _count_processors(self, kind: DeviceKind) -> int:
        if "VK_NV_shader_sm_builtins" in self._supported_extensions:
            properties = self._query_properties(vk.VkPhysicalDeviceShaderSMBuiltinsPropertiesNV())
            return int(properties.shaderSMCount)
        if "VK_AMD_shader_core_properties2" in self._supported_extensions:
            properties = self._query_properties(vk.VkPhysicalDeviceShaderCoreProperties2AMD())
            return int(properties.activeComputeUnitCount)
        return {"discrete": 32, "integrated": 8, "software": len(list_usable_cores())}[kind]

    def _enable_subgroups(self) -> int:
        """Enable subgroup size control and return the subgroup size, or return 1 if it is not guaranteed.

        Without size control, a driver may run smaller subgroups than it reports.
        """
        self.has_variable_subgroup_size = False
        properties = self._query_properties(vk.VkPhysicalDeviceSubgroupProperties())
        has_shuffles = bool(properties.supportedOperations & vk.VK_SUBGROUP_FEATURE_SHUFFLE_BIT)
        if not has_shuffles or _SIZE_CONTROL_EXTENSION not in self._supported_extensions:
            return 1
        features = self._query_features(vk.VkPhysicalDeviceSubgroupSizeControlFeatures())
        sizes = self._query_properties(vk.VkPhysicalDeviceSubgroupSizeControlProperties())
        is_variable = sizes.minSubgroupSize != sizes.maxSubgroupSize
        controls_compute_stage = bool(sizes.requiredSubgroupSizeStages & vk.VK_SHADER_STAGE_COMPUTE_BIT)
        can_require_size = bool(features.subgroupSizeControl) and controls_compute_stage
        if not features.computeFullSubgroups or (is_variable and not can_require_size):
            return 1
        self.has_variable_subgroup_size = is_variable
        self._enabled_extensions.add(_SIZE_CONTROL_EXTENSION)
        self._enabled_features.append(features)
        return int(min(max(32, sizes.minSubgroupSize), sizes.maxSubgroupSize))

    def _enable_cooperative_matrices(self) -> dict[str, tuple[int, int, int]]:
        """Enable cooperative matrices if supported, and return the largest usable shape of each type."""
        has_vulkan_1_2 = self.properties.apiVersion >= vk.VK_MAKE_VERSION(1, 2, 0)
        if _MATRIX_EXTENSION not in self._supported_extensions or not has_vulkan_1_2:
            return {}
        matrices = self._query_features(vk.VkPhysicalDeviceCooperativeMatrixFeaturesKHR())
        float16 = self._query_features(vk.VkPhysicalDeviceShaderFloat16Int8Features())
        memory_model = self._query_features(vk.VkPhysicalDeviceVulkanMemoryModelFeatures())
        if not (matrices.cooperativeMatrix and float16.shaderFloat16 and memory_model.vulkanMemoryModel):
            return {}
        matrices.cooperativeMatrixRobustBufferAccess = False
        self._enabled_extensions.add(_MATRIX_EXTENSION)
        self._enabled_features += [matrices, float16, memory_model]
        operand_types = {vk.VK_COMPONENT_TYPE_FLOAT16_KHR: "f16"}
        if _BFLOAT16_EXTENSION in self._supported_extensions:
            # The binding predates this extension. Its feature structure has three flags, like the memory
            # model's, and the last one is for cooperative matrices.
            structure = vk.VkPhysicalDeviceVulkanMemoryModelFeatures(sType=_BFLOAT16_ENUM_VALUE)
            bfloat16 = self._query_features(structure)
            if bfloat16.vulkanMemoryModelAvailabilityVisibilityChains:
                self._enabled_extensions.add(_BFLOAT16_EXTENSION)
                self._enabled_features.append(bfloat16)
                operand_types[_BFLOAT16_ENUM_VALUE] = "bf16"
        shapes = [
            (operand_types[shape.AType], (shape.MSize, shape.NSize, shape.KSize))
            for shape in self._query_matrix_properties()
            if shape.AType in operand_types
            and shape.BType == shape.AType
            and shape.CType == shape.ResultType == vk.VK_COMPONENT_TYPE_FLOAT32_KHR
            and shape.scope == vk.VK_SCOPE_SUBGROUP_KHR
            and {shape.MSize, shape.NSize, shape.KSize} <= {8, 16}
        ]
        return dict(sorted(shapes))  # the last entry of a type, which is the largest, is kept

    def _query_matrix_properties(self) -> Handle:
        """List the cooperative matrix shapes. The binding's own wrapper leaves each sType unset."""
        name = "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"
        query = vk.ffi.cast(f"PFN_{name}", vk.lib.vkGetInstanceProcAddr(self._instance, name.encode()))
        shape_count = vk.ffi.new("uint32_t*")
        query(self._physical_device, shape_count, vk.ffi.NULL)
        structures = [vk.VkCooperativeMatrixPropertiesKHR() for _ in range(shape_count[0])]
        shapes = vk.ffi.new("VkCooperativeMatrixPropertiesKHR[]", structures)
        query(self._physical_device, shape_count, shapes)
        return shapes


def _create_instance() -> Handle:
    # The loader lists MoltenVK only for an instance that requests portability drivers.
    extensions = vk.vkEnumerateInstanceExtensionProperties(None)
    has_portability = any(extension.extensionName == _PORTABILITY_EXTENSION for extension in extensions)
    application = vk.VkApplicationInfo(pApplicationName="ttsconform", apiVersion=vk.VK_MAKE_VERSION(1, 3, 0))
    instance_info = vk.VkInstanceCreateInfo(
        flags=vk.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR if has_portability else 0,
        pApplicationInfo=application,
        ppEnabledExtensionNames=[_PORTABILITY_EXTENSION] if has_portability else [],
    )
    return vk.vkCreateInstance(instance_info, None)


def _get_device_kind(physical_device: Handle) -> DeviceKind:
    properties = vk.vkGetPhysicalDeviceProperties(physical_device)
    return _DEVICE_KINDS.get(properties.deviceType, "integrated")


def _select_physical_device(devices: Handle, index: int | None) -> Handle:
    if len(devices) == 0:
        raise Unavailable(f"Vulkan lists no device. {_DRIVER_HINT}")
    if index is None:
        return min(devices, key=lambda device: _KIND_PREFERENCE.index(_get_device_kind(device)))
    if index not in range(len(devices)):
        device_list = ", ".join(
            f"{device_index}: {vk.vkGetPhysicalDeviceProperties(device).deviceName}"
            for device_index, device in enumerate(devices)
        )
        raise Unavailable(f"There is no Vulkan device {index}. The devices are {device_list}.")
    return devices[index]


def _select_queue_family(physical_device: Handle) -> int:
    """Select a compute queue family. Prefer one without graphics, so that the desktop is not blocked."""
    families = vk.vkGetPhysicalDeviceQueueFamilyProperties(physical_device)
    family_flags = [family.queueFlags for family in families]
    compute_indices = [index for index, flags in enumerate(family_flags) if flags & vk.VK_QUEUE_COMPUTE_BIT]
    if not compute_indices:
        raise Unavailable("The Vulkan device has no compute queue. Select another by its index.")
    return min(compute_indices, key=lambda index: family_flags[index] & vk.VK_QUEUE_GRAPHICS_BIT)
