"""Builds the manylinux wheels into dist/, and checks them with auditwheel.

It needs no container: the compilers, the C library and the interpreters come from conda-forge.
"""

import argparse
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from fetch_codecs import fetch_codecs
from toolchain import CACHE, CONDA_PLATFORMS, GLIBC, ROOT, Toolchain, python_prefix

# The wheel of 3.12 uses the stable ABI, and so serves every later Python that has a GIL.
PYTHONS = ("3.11", "3.12", "3.14t")
CODECS = CACHE / "codecs"


def build_wheel(machine: str, version: str, output: Path) -> None:
    toolchain = Toolchain.install(machine)
    build = CACHE / "wheels" / f"{version}-{machine}"
    unchecked = build / "unchecked"
    shutil.rmtree(unchecked, ignore_errors=True)
    settings = {"build-dir": build, "wheel.py-api": "cp312"}
    options = [f"--config-settings={name}={value}" for name, value in settings.items()]
    for name, value in _cmake_variables(toolchain, version).items():
        options.append(f"--config-settings=cmake.define.{name}={value}")
    pip = [str(_build_python(version)), "-m", "pip", "wheel", "-q", "--no-deps", f"-w{unchecked}"]
    environment = _environment(toolchain, version)
    subprocess.run([*pip, "--no-build-isolation", *options, ROOT], env=environment, check=True)
    (built,) = unchecked.glob("*.whl")
    _remove_search_paths(built, toolchain)
    output.mkdir(parents=True, exist_ok=True)
    checked = _check_and_tag(built, machine, environment)
    print(shutil.move(checked, output / checked.name))


def _remove_search_paths(wheel: Path, toolchain: Toolchain) -> None:
    """conda-forge's compilers put their own directory into everything that they link."""
    with tempfile.TemporaryDirectory() as folder:
        tool = [sys.executable, "-m", "wheel"]
        subprocess.run([*tool, "unpack", "-d", folder, wheel], check=True)
        (contents,) = Path(folder).iterdir()
        patchelf = toolchain.prefix / "bin" / "patchelf"
        subprocess.run([patchelf, "--remove-rpath", *contents.rglob("*.so")], check=True)
        subprocess.run([*tool, "pack", "-d", wheel.parent, contents], check=True)


def _check_and_tag(wheel: Path, machine: str, environment: dict[str, str]) -> Path:
    """auditwheel can be held to a policy only for this machine, so it is asked for the best."""
    folder = wheel.parent / "repaired"
    repair = [sys.executable, "-m", "auditwheel", "repair", "--only-plat", "-w", str(folder)]
    subprocess.run([*repair, wheel], env=environment, check=True)
    (repaired,) = folder.glob("*.whl")
    best = re.search(r"manylinux_2_(\d+)_", repaired.name)
    if best is None or int(best[1]) > int(GLIBC.removeprefix("2.")):
        sys.exit(f"{wheel} needs more than glibc {GLIBC}; `auditwheel show` names the symbols")
    # No older glibc has been tested, even where the symbols would allow it.
    tag = f"manylinux_{GLIBC.replace('.', '_')}_{machine}"
    retag = [sys.executable, "-m", "wheel", "tags", "--remove", "--platform-tag", tag]
    subprocess.run([*retag, repaired], check=True, stdout=subprocess.DEVNULL)
    return next(folder.glob("*.whl"))


def _build_python(version: str) -> Path:
    """This machine's interpreter of that version, with the build's requirements."""
    environment = CACHE / "wheels" / f"tools-{version}"
    python = environment / "bin" / "python"
    requires = tomllib.loads((ROOT / "pyproject.toml").read_text())["build-system"]["requires"]
    base = python_prefix(version) / "bin" / "python"
    if not python.exists():
        subprocess.run([base, "-m", "venv", environment], check=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", *requires], check=True)
    return python


def _cmake_variables(toolchain: Toolchain, version: str) -> dict[str, str | Path]:
    ccache = toolchain.prefix / "bin" / "ccache"  # most objects are the same for every Python
    return {
        "CMAKE_C_COMPILER": toolchain.tool("gcc"),
        "CMAKE_CXX_COMPILER": toolchain.tool("g++"),
        "CMAKE_C_COMPILER_LAUNCHER": ccache,
        "CMAKE_CXX_COMPILER_LAUNCHER": ccache,
        "CMAKE_STRIP": toolchain.tool("strip"),
        "CMAKE_MODULE_LINKER_FLAGS": f"-L{toolchain.old_cxx_library_directory()}",
        "EBBTIDE_CODEC_SOURCES": CODECS,
        "Python_INCLUDE_DIR": python_prefix(version, toolchain.machine)
        / f"include/python{version}",
    }


def _environment(toolchain: Toolchain, version: str) -> dict[str, str]:
    folders = [Path(sys.executable).parent, *os.get_exec_path(), toolchain.prefix / "bin"]
    environment = {**os.environ, "PATH": os.pathsep.join(map(str, folders))}
    if toolchain.machine != platform.machine():
        abi = version.replace(".", "")
        environment["_PYTHON_HOST_PLATFORM"] = f"linux-{toolchain.machine}"
        environment["SETUPTOOLS_EXT_SUFFIX"] = f".cpython-{abi}-{toolchain.machine}-linux-gnu.so"
    return environment


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--machine", nargs="+", choices=CONDA_PLATFORMS, default=CONDA_PLATFORMS)
    parser.add_argument("--python", nargs="+", choices=PYTHONS, default=PYTHONS)
    parser.add_argument("--output", type=Path, default=ROOT / "dist")
    arguments = parser.parse_args()
    try:
        fetch_codecs(CODECS)
        for machine in arguments.machine:
            for version in arguments.python:
                build_wheel(machine, version, arguments.output)
    except subprocess.CalledProcessError as error:
        sys.exit(f"{shlex.join(map(str, error.cmd[:4]))} failed, for the reason above")


if __name__ == "__main__":
    main()
