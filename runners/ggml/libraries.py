"""Finding and loading the shared libraries of a ggml build, with a diagnosis when one does not load."""

import ctypes
import filecmp
import os
import re
import sys
from pathlib import Path

from ttsconform.runners.protocol import Unavailable

# The file name suffix of a shared library on each system. Loadable backends end in .so on macOS too.
SUFFIX_PATTERNS = {"Windows": r"\.dll", "Linux": r"\.so(\.\d+)*", "macOS": r"(\.\d+)*\.dylib|\.so"}
HOST_SYSTEM = {"win32": "Windows", "darwin": "macOS"}.get(sys.platform, "Linux")
ELF_MACHINES = {3: "x86", 40: "32-bit Arm", 62: "x86-64", 183: "64-bit Arm", 243: "RISC-V"}
MAX_SEARCH_DEPTH = 5  # build/vendor/ggml/src/ggml-cuda/Release
LOAD_WITH_ALTERED_SEARCH_PATH = 8  # makes Windows search the library's directory and PATH for dependencies
WINDOWS_ERROR_BAD_EXE_FORMAT = 193
STATIC_BASE_NAMES = ("libggml-base.a", "ggml-base.a", "ggml-base.lib")
SHARED_BUILD_ADVICE = (
    "Build with -DBUILD_SHARED_LIBS=ON. audio.cpp overrides that option, and needs "
    "-DENGINE_ENABLE_CPU_ALL_VARIANTS=ON -DENGINE_ENABLE_NATIVE_CPU=OFF instead. "
    "Most of CrispASR's command-line releases are static: use one of its library archives."
)


def find_libraries(directory: Path) -> dict[str, list[Path]]:
    """Return the libraries under `directory` by component, such as `base` or `cuda`, or raise Unavailable.

    A component has several files if it was built in several variants.
    """
    if not directory.is_dir():
        raise Unavailable(
            f"{directory} is not a directory; pass the directory that contains ggml's shared libraries"
        )
    files = _list_candidate_files(directory)
    components = _group_by_component(files, HOST_SYSTEM)
    if "base" not in components:
        raise Unavailable(_describe_missing_base(directory, files))
    base_path, *other_base_paths = components["base"]
    other_builds = [
        path.parent for path in other_base_paths if not filecmp.cmp(base_path, path, shallow=False)
    ]
    if other_builds and base_path.parent != directory:
        raise Unavailable(
            f"{directory} contains several ggml builds; "
            f"pass one, such as {base_path.parent} or {other_builds[0]}"
        )
    build_files = [file for file in files if not any(build in file.parents for build in other_builds)]
    # An install prefix or a wheel may contain a library twice. Keep the shallowest file of each name.
    return {
        component: list({path.name: path for path in reversed(paths)}.values())
        for component, paths in _group_by_component(build_files, HOST_SYSTEM).items()
    }


def list_backend_kinds(directory: Path) -> list[str]:
    """Return the backends of the build under `directory`, the CPU first, or raise Unavailable."""
    kinds = find_libraries(directory).keys() - {"base"}
    if not kinds:
        raise Unavailable(
            f"{directory} contains ggml-base and no backend, such as ggml-cpu; pass a directory with both"
        )
    return sorted(kinds, key=lambda kind: (kind != "cpu", kind))


def load_library(path: Path) -> ctypes.CDLL:
    """Load the shared library at `path`, or raise Unavailable with the cause."""
    try:
        return ctypes.CDLL(str(path), winmode=LOAD_WITH_ALTERED_SEARCH_PATH)
    except OSError as error:
        raise Unavailable(f"cannot load {path}: {_diagnose_load_error(path, error)}") from error


def _list_candidate_files(directory: Path) -> list[Path]:
    """List the shallowest files first, and an unversioned name before its versioned ones."""
    root = directory.absolute()
    files = []
    for parent, subdirectories, file_names in os.walk(root):
        if len(Path(parent).parts) - len(root.parts) == MAX_SEARCH_DEPTH:
            subdirectories.clear()
        subdirectories[:] = [
            name for name in subdirectories if not name.startswith(".") and name != "CMakeFiles"
        ]
        files += [Path(parent, name) for name in file_names if "ggml-" in name]
    return sorted(files, key=lambda path: (len(path.parts), len(path.name), path))


def _group_by_component(files: list[Path], system: str) -> dict[str, list[Path]]:
    """Group the libraries for `system`, keeping the first file for each directory and variant."""
    pattern = rf"(?:lib)?ggml-(?P<component>[a-z]+)(?P<variant>-[\w.]+?)?({SUFFIX_PATTERNS[system]})"
    components: dict[str, dict[tuple[Path, str], Path]] = {}
    for file in files:
        if match := re.fullmatch(pattern, file.name):
            variants = components.setdefault(match["component"], {})
            variants.setdefault((file.parent, match["variant"]), file)
    return {component: list(variants.values()) for component, variants in components.items()}


def _describe_missing_base(directory: Path, files: list[Path]) -> str:
    for system in SUFFIX_PATTERNS:
        if "base" in _group_by_component(files, system):
            return f"the ggml in {directory} is built for {system}, and this is {HOST_SYSTEM}"
    is_static = any(file.name in STATIC_BASE_NAMES for file in files)
    cause = "its ggml-base is a static library" if is_static else "it has no ggml-base shared library"
    return f"no ggml in {directory}: {cause}. {SHARED_BUILD_ADVICE}"


def _diagnose_load_error(path: Path, error: OSError) -> str:
    if not path.exists():
        return "it is a link to a file that is missing"
    # Linux reports a library for another architecture as a missing file.
    library_machine = _read_elf_machine(path)
    python_machine = _read_elf_machine(Path(sys.executable))
    if library_machine and python_machine and library_machine != python_machine:
        return f"it is built for another architecture, {library_machine}, and this Python is {python_machine}"
    is_bad_windows_format = getattr(error, "winerror", 0) == WINDOWS_ERROR_BAD_EXE_FORMAT
    if is_bad_windows_format or "incompatible architecture" in str(error):
        return f"it is built for another architecture ({error})"
    if isinstance(error, FileNotFoundError):
        return "a dependency is missing; `dumpbin /dependents` lists the DLLs to put beside it or on PATH"
    if re.search("cannot open shared object|Library not loaded|Error loading shared library", str(error)):
        variable = "DYLD_LIBRARY_PATH" if HOST_SYSTEM == "macOS" else "LD_LIBRARY_PATH"
        return f"a dependency is missing ({error}); install it, or add its directory to {variable}"
    return str(error)


def _read_elf_machine(path: Path) -> str:
    """Return the architecture in the file's ELF header, or "" if it is not a readable ELF file."""
    if not os.access(path, os.R_OK):
        return ""
    with path.open("rb") as file:
        header = file.read(20)
    if not header.startswith(b"\x7fELF"):
        return ""
    machine = int.from_bytes(header[18:], "little")
    return ELF_MACHINES.get(machine, f"ELF machine {machine}")
