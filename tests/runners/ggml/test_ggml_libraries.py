"""Finding and loading a ggml build, in common directory layouts, and with common defects."""

import subprocess
import sys
from pathlib import Path

import pytest
from helpers.cli_runner import SINGLE_CASE_ID, run_cli
from helpers.ggml_fork import GGML_LIBRARY_DIRECTORY, requires_compiler, requires_ggml_build

from ttsconform.fixtures.errors import InputError
from ttsconform.runners.ggml import libraries
from ttsconform.runners.protocol import Unavailable
from ttsconform.runners.registry import list_backends


def create_files(directory, names, content=b""):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)


def compile_library(path, source, *flags):
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-xnone", "-o", path, *flags]
    subprocess.run(command, input=source, text=True, check=True)


def evaluate_in_subprocess(expression):
    """Return `expression` as printed, or its error message. A process can load only one build."""
    script = f"from ttsconform.runners.ggml import create; print({expression})"
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    return (process.stdout or process.stderr).splitlines()[-1]


def list_ggml_backends(directory):
    return [backend for backend in list_backends([str(directory)]) if backend.name.startswith("ggml-")]


@pytest.fixture
def cpu_build(tmp_path):
    library_paths = libraries.find_libraries(Path(GGML_LIBRARY_DIRECTORY))
    for component in ("base", "cpu"):
        (tmp_path / f"libggml-{component}.so").symlink_to(library_paths[component][0])
    return tmp_path


@pytest.mark.parametrize(
    ("system", "expected", "ignored"),
    [
        (
            "Linux",
            {"base": ["src/libggml-base.so"], "cuda": ["src/ggml-cuda/libggml-cuda.so"]},
            ["src/libggml-base.so.0", "src/libggml-base.so.0.9.4", "src/libggml.so", "src/libggml-cpu.a"],
        ),
        (
            "Linux",
            {
                "base": ["lib/libggml-base.so.0"],
                "cpu": ["bin/libggml-cpu-sse42.so", "bin/libggml-cpu-x64.so"],
            },
            ["lib/again/libggml-base.so.0", "lib/again/libggml-cpu-x64.so", "include/ggml-cuda.h"],
        ),
        (
            "Windows",
            {"base": ["bin/Release/ggml-base.dll"], "hip": ["bin/Release/ggml-hip.dll"]},
            ["src/Release/ggml-base.lib"],
        ),
        (
            "macOS",
            {"base": ["libggml-base.dylib"], "metal": ["libggml-metal.so"]},
            ["libggml-base.0.dylib", "ggml-metal.metal"],
        ),
    ],
)
def test_libraries_are_found_in_layout(tmp_path, monkeypatch, system, expected, ignored):
    monkeypatch.setattr(libraries, "HOST_SYSTEM", system)
    create_files(tmp_path, [*ignored, *(name for names in expected.values() for name in names)])
    actual = {component: sorted(paths) for component, paths in libraries.find_libraries(tmp_path).items()}
    assert actual == {component: [tmp_path / name for name in names] for component, names in expected.items()}


def test_libraries_of_two_builds_are_not_mixed(tmp_path, monkeypatch):
    monkeypatch.setattr(libraries, "HOST_SYSTEM", "Linux")
    create_files(tmp_path, ["old/libggml-base.so", "old/libggml-cuda.so"], b"old")
    create_files(tmp_path, ["new/libggml-base.so"], b"new")
    with pytest.raises(Unavailable, match="several ggml builds"):
        libraries.find_libraries(tmp_path)
    create_files(tmp_path, ["libggml-base.so"], b"own")
    assert libraries.find_libraries(tmp_path) == {"base": [tmp_path / "libggml-base.so"]}


def test_directory_without_loadable_build_is_unavailable(tmp_path, monkeypatch):
    monkeypatch.setattr(libraries, "HOST_SYSTEM", "Linux")
    with pytest.raises(Unavailable, match="is not a directory"):
        libraries.find_libraries(tmp_path / "absent")
    with pytest.raises(Unavailable, match=r"no ggml in .*no ggml-base shared library.*BUILD_SHARED_LIBS"):
        libraries.find_libraries(tmp_path)
    create_files(tmp_path, ["libggml-base.a"])
    with pytest.raises(Unavailable, match=r"is a static library.*ENGINE_ENABLE_CPU_ALL_VARIANTS=ON"):
        libraries.find_libraries(tmp_path)
    create_files(tmp_path, ["ggml-base.dll"])
    with pytest.raises(Unavailable, match="built for Windows, and this is Linux"):
        libraries.find_libraries(tmp_path)


@requires_compiler
def test_wrong_architecture_is_reported(tmp_path):
    path = tmp_path / "libggml-base.so"
    compile_library(path, "int nothing;")
    image = path.read_bytes()
    path.write_bytes(image[:18] + bytes([243, 0]) + image[20:])
    create_files(tmp_path, ["libggml-cpu.so"])
    with pytest.raises(InputError, match="another architecture, RISC-V"):
        list_ggml_backends(tmp_path)


@requires_compiler
def test_missing_symbol_is_reported(tmp_path):
    compile_library(tmp_path / "libggml-base.so", "void ggml_init(void) {}")
    create_files(tmp_path, ["libggml-cpu.so"])
    with pytest.raises(InputError, match="lacks the symbol ggml_free"):
        list_ggml_backends(tmp_path)


@requires_ggml_build
@requires_compiler
def test_every_backend_is_offered_and_fails_independently(cpu_build):
    runtime = cpu_build / "libruntime.so.13"
    compile_library(runtime, "int launch;", "-Wl,-soname,libruntime.so.13")
    compile_library(cpu_build / "libggml-cuda.so", "extern int launch; int *use = &launch;", runtime)
    runtime.unlink()
    compile_library(cpu_build / "libggml-opencl.so", "void *ggml_backend_opencl_reg(void) { return 0; }")
    compile_library(cpu_build / "libggml-sycl.so", "void ggml_backend_sycl_reg(void) { __builtin_abort(); }")
    argv = ["--ggml-lib", cpu_build, "--no-timing", "-k", f"{SINGLE_CASE_ID} and ggml-"]
    command = run_cli(cpu_build, "run", *argv, OMP_NUM_THREADS="1")
    assert command.get_verdicts(backend="ggml-cpu") == {"pass"}, command.output
    backends = {backend["name"]: str(backend) for backend in command.run["backends"]}
    assert "libggml-cuda.so: a dependency is missing (libruntime.so.13" in backends["ggml-cuda"]
    assert "finds no opencl device" in backends["ggml-opencl"]
    assert "SIGABRT" in backends["ggml-sycl"]


@requires_ggml_build
@requires_compiler
def test_variant_with_highest_score_is_loaded(cpu_build):
    original_path = (cpu_build / "libggml-cpu.so").resolve()
    (cpu_build / "libggml-cpu.so").unlink()
    for variant, score in (("old", 1), ("native", 5), ("future", 0)):
        source = f"""void *ggml_backend_cpu_reg(void);
            void *ggml_backend_init(void) {{ return ggml_backend_cpu_reg(); }}
            int ggml_backend_score(void) {{ return {score}; }}"""
        compile_library(
            cpu_build / f"libggml-cpu-{variant}.so",
            source,
            original_path,
            f"-Wl,-rpath,{original_path.parent}",
        )
    assert "libggml-cpu-native.so" in evaluate_in_subprocess(f"create({str(cpu_build)!r}, 'cpu').describe()")


@requires_ggml_build
def test_vulkan_starts_without_visible_devices_variable(monkeypatch):
    monkeypatch.delenv("GGML_VK_VISIBLE_DEVICES", raising=False)
    assert "ggml" in evaluate_in_subprocess(f"create({GGML_LIBRARY_DIRECTORY!r}, 'vulkan').describe().engine")


@requires_ggml_build
def test_backend_without_device_is_listed_and_reports_cause(tmp_path, monkeypatch):
    monkeypatch.delenv("GGML_VK_VISIBLE_DEVICES", raising=False)
    for name in ("VK_DRIVER_FILES", "VK_ICD_FILENAMES"):
        monkeypatch.setenv(name, str(tmp_path / "none.json"))
    assert "ggml-vulkan" in [backend.name for backend in list_ggml_backends(GGML_LIBRARY_DIRECTORY)]
    assert "finds no vulkan device" in evaluate_in_subprocess(f"create({GGML_LIBRARY_DIRECTORY!r}, 'vulkan')")
    assert "has no metal backend" in evaluate_in_subprocess(f"create({GGML_LIBRARY_DIRECTORY!r}, 'metal')")
