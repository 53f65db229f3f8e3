"""Load a compiled shader, and read the names of its constants, parameters and buffers from its SPIR-V."""

import struct
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from hashlib import sha256
from pathlib import Path

SPIRV_DIRECTORY = Path(__file__).parent / "spirv"
BINDING_COUNT = 8
PUSH_CONSTANT_BYTES = 128

# The variants of each shader; an unlisted shader has only "plain". A variant's name is defined as a macro.
SHADER_VARIANTS: dict[str, tuple[str, ...]] = {
    "attention": ("plain", "subgroups", "wide"),
    "cooperative": ("float16", "bfloat16"),
    "decode_attention": ("subgroups",),
    "direct": ("plain", "subgroups", "wide"),
    "matvec": ("plain", "subgroups", "wide"),
    "norm": ("plain", "subgroups"),
    "rope": ("plain", "subgroups"),
}

_HEADER_WORD_COUNT = 5
_OP_NAME = 5
_OP_MEMBER_NAME = 6
_OP_FUNCTION = 54
_OP_DECORATE = 71
_DECORATION_SPEC_ID = 1
_DECORATION_BINDING = 33


class VulkanShader:
    """A SPIR-V module, with its specialization constants, binding slots and push constants by name."""

    def __init__(self, code: bytes) -> None:
        self.code = code
        self.constant_ids: dict[str, int] = {}
        self.binding_slots: dict[str, int] = {}
        member_names = []
        names_by_id = {}
        for opcode, operands in _iterate_declarations(code):
            if opcode == _OP_NAME:
                names_by_id[operands[0]] = _decode_string(operands[1:])
            elif opcode == _OP_MEMBER_NAME and names_by_id[operands[0]] == "Parameters":
                member_names.append(_decode_string(operands[2:]))
            elif opcode == _OP_DECORATE and operands[1] == _DECORATION_SPEC_ID and operands[0] in names_by_id:
                self.constant_ids[names_by_id[operands[0]]] = operands[2]
            elif opcode == _OP_DECORATE and operands[1] == _DECORATION_BINDING:
                buffer_name = names_by_id[operands[0]].removesuffix("_buffer")
                self.binding_slots[buffer_name] = operands[2]
        self.parameter_names = member_names[2:]  # those after `base` and `first_group`

    def pack_push_constants(
        self, base_offsets: Sequence[int], first_group: int, parameters: Mapping[str, float]
    ) -> bytes:
        """Pack the `Parameters` block. A Python float becomes a GLSL float, and an int a 32-bit integer."""
        values = [*base_offsets, first_group, *(parameters[name] for name in self.parameter_names)]
        struct_format = "".join("f" if isinstance(value, float) else "i" for value in values)
        return struct.pack(struct_format, *values).ljust(PUSH_CONSTANT_BYTES, b"\0")


@cache
def load_shader(name: str) -> VulkanShader:
    """Load the committed module `name`, which has the form "shader.variant"."""
    return VulkanShader((SPIRV_DIRECTORY / f"{name}.spv").read_bytes())


def compute_shader_fingerprint() -> str:
    """Hash all committed modules. The runner reports the hash as its version."""
    code = b"".join(path.read_bytes() for path in sorted(SPIRV_DIRECTORY.glob("*.spv")))
    return sha256(code).hexdigest()[:8]


def _iterate_declarations(code: bytes) -> Iterator[tuple[int, Sequence[int]]]:
    """Yield the opcode and the operands of each instruction before the first function."""
    words = memoryview(code).cast("I")
    offset = _HEADER_WORD_COUNT
    while (opcode := words[offset] & 0xFFFF) != _OP_FUNCTION:
        word_count = words[offset] >> 16
        yield opcode, words[offset + 1 : offset + word_count].tolist()
        offset += word_count


def _decode_string(words: Sequence[int]) -> str:
    return struct.pack(f"{len(words)}I", *words).rstrip(b"\0").decode()
