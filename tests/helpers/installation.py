"""Builds the package from a copy of the source, and installs it into a new environment."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).parents[2]
PACKAGED_DIRECTORIES = ("fixtures", "golden", "runners", "suites", "tools")
PACKAGED_FILES = ("pyproject.toml", "README.md", "LICENSE", ".gitattributes")


def run_command(*argv, **options):
    subprocess.run(list(map(str, argv)), check=True, capture_output=True, **options)


def copy_source(directory):
    source = directory / "source"
    for name in PACKAGED_DIRECTORIES:
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in PACKAGED_FILES:
        shutil.copy(ROOT / name, source / name)
    return source


def build_wheel(source):
    run_command(sys.executable, "-m", "build", "--wheel", "--no-isolation", source)
    (wheel,) = (source / "dist").glob("*.whl")
    return wheel


def install_package(package, directory):
    """Return the scripts directory of an environment with our dependencies but no editable install."""
    venv_directory = directory / "environment"
    venv.create(venv_directory)
    paths = sysconfig.get_paths("venv", {"base": venv_directory})
    Path(paths["purelib"], "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    python = Path(paths["scripts"], "python")
    run_command(
        python, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--ignore-installed", package
    )
    return Path(paths["scripts"])
