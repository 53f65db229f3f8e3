"""Compile the shaders: `python -m ttsconform.runners.vulkan.build`. Users need only the committed SPIR-V."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from ttsconform.fixtures.errors import InputError
from ttsconform.runners.vulkan.activations import generate_activation_cases
from ttsconform.runners.vulkan.shader import SHADER_VARIANTS, SPIRV_DIRECTORY

SOURCE_DIRECTORY = Path(__file__).parent / "shaders"
SHADERC_VERSION = "2026.3"  # other versions generate different SPIR-V


def find_compiler() -> str:
    """Return the path of glslc. Raise InputError if it is absent or is not from SHADERC_VERSION."""
    compiler = shutil.which(os.environ.get("GLSLC", "glslc"))
    if compiler:
        version_output = subprocess.check_output([compiler, "--version"], text=True)
        if f"v{SHADERC_VERSION}" in version_output.split():
            return compiler
    raise InputError(
        f"The shaders are built with glslc from shaderc {SHADERC_VERSION}. Add it to PATH or set GLSLC "
        f"to its path; conda-forge has it as shaderc={SHADERC_VERSION}."
    )


def compile_shaders(compiler: str, source_directory: Path = SOURCE_DIRECTORY) -> dict[str, bytes]:
    """Compile every variant of every shader, and return the SPIR-V modules by file name.

    The modules are not optimized, so that they keep the debug names that the host looks up.
    """
    command = [compiler, "--target-env=vulkan1.1", f"-DACTIVATION_CASES={generate_activation_cases()}"]
    modules = {}
    for source in sorted(source_directory.glob("*.comp")):
        for variant in SHADER_VARIANTS.get(source.stem, ("plain",)):
            argv = [*command, f"-D{variant.upper()}", source.name, "-o", "-"]
            modules[f"{source.stem}.{variant}.spv"] = subprocess.check_output(argv, cwd=source_directory)
    return modules


def main() -> None:
    """Replace the modules in SPIRV_DIRECTORY with newly compiled ones."""
    try:
        modules = compile_shaders(find_compiler())
    except (InputError, subprocess.CalledProcessError) as error:
        sys.exit(str(error))
    for path in SPIRV_DIRECTORY.glob("*.spv"):
        if path.name not in modules:
            path.unlink()
    for file_name, code in modules.items():
        (SPIRV_DIRECTORY / file_name).write_bytes(code)


if __name__ == "__main__":
    main()
