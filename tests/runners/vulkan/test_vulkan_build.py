"""The committed SPIR-V must be the compiler's output for the committed shader sources."""

import pytest

from ttsconform.fixtures.errors import InputError
from ttsconform.runners.vulkan.build import compile_shaders, find_compiler
from ttsconform.runners.vulkan.shader import SPIRV_DIRECTORY


def test_committed_spirv_matches_source():
    try:
        compiled = compile_shaders(find_compiler())
    except InputError as error:
        pytest.skip(str(error))
    committed = {path.name: path.read_bytes() for path in SPIRV_DIRECTORY.glob("*.spv")}
    stale_names = [name for name in compiled | committed if compiled.get(name) != committed.get(name)]
    assert compiled
    assert not stale_names, "run: python -m ttsconform.runners.vulkan.build"
