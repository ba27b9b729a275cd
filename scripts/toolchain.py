"""Compilers and interpreters from conda-forge, which build for glibc 2.28 on any newer system."""

import os
import platform
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CACHE = ROOT / "build" / "platforms"
GLIBC = "2.28"
CONDA_PLATFORMS = {"x86_64": "linux-64", "aarch64": "linux-aarch64"}
# The newest symbol versions of libstdc++ that manylinux_2_28 allows, which are GCC 8's.
_NEWEST_CXX_VERSIONS = {"GLIBCXX": (3, 4, 24), "CXXABI": (1, 3, 11)}


def conda_environment(name: str, *packages: str, machine: str = platform.machine()) -> Path:
    """Makes the environment, unless it is there already with these packages."""
    prefix = CACHE / f"{name}-{machine}"
    stamp = prefix / ".packages"
    if stamp.exists() and stamp.read_text() == repr(packages):
        return prefix
    if shutil.which("micromamba") is None:
        sys.exit(f"micromamba is needed to install {', '.join(packages)}; put it on the PATH")
    shutil.rmtree(prefix, ignore_errors=True)
    create = ["micromamba", "create", "--quiet", "--yes", "--no-pyc", "--prefix", str(prefix)]
    source = ["--override-channels", "-c", "conda-forge", "--platform", CONDA_PLATFORMS[machine]]
    environment = {**os.environ, "CONDA_OVERRIDE_GLIBC": GLIBC}
    subprocess.run([*create, *source, *packages], env=environment, check=True)
    stamp.write_text(repr(packages))
    return prefix


def python_prefix(version: str, machine: str = platform.machine()) -> Path:
    """The installation of a version such as 3.12, or of a free-threaded one such as 3.14t."""
    number = version.removesuffix("t")
    abi = f"python_abi={number}=*_cp{version.replace('.', '')}"
    return conda_environment(f"python{version}", f"python={number}", abi, machine=machine)


@dataclass(frozen=True)
class Toolchain:
    machine: str
    prefix: Path

    @classmethod
    def install(cls, machine: str) -> "Toolchain":
        target = CONDA_PLATFORMS[machine]
        packages = (f"gxx_impl_{target}=14", f"sysroot_{target}={GLIBC}", "ccache", "patchelf")
        return cls(machine, conda_environment(f"compilers-{machine}-on", *packages))

    def tool(self, name: str) -> Path:
        return self.prefix / "bin" / f"{self.machine}-conda-linux-gnu-{name}"

    @property
    def sysroot(self) -> Path:
        return self.prefix / f"{self.machine}-conda-linux-gnu" / "sysroot"

    def old_cxx_library_directory(self) -> Path:
        """A directory for -L, whose libstdc++ offers only what every manylinux_2_28 system has.

        Newer functions then come from the static library, as with manylinux's own compilers. All of
        it must not: the plug-ins throw exceptions that a framework's libstdc++ catches.
        """
        directory = self.prefix / "old-libstdc++"
        script = directory / "libstdc++.so"
        if script.exists():
            return directory
        directory.mkdir(exist_ok=True)
        definitions, versions = [], dict[str, str]()
        for kind, name, version in self._old_cxx_symbols():
            type_ = "function" if kind in "TW" else "object"
            definitions.append(f".globl {name}\n.type {name}, %{type_}\n{name}: .quad 0\n")
            versions[version] = f"{versions.get(version, '')} {name};"
        (directory / "names.s").write_text("".join(definitions))
        (directory / "names.map").write_text("".join(f"{v} {{{versions[v]}}};\n" for v in versions))
        link = ["-shared", "-nostdlib", "-Wl,-soname,libstdc++.so.6,--version-script,names.map"]
        command = [str(self.tool("gcc")), *link, "names.s", "-o", "names.so"]
        subprocess.run(command, cwd=directory, check=True)
        script.write_text("GROUP(names.so -l:libstdc++.a)\n")
        return directory

    def _old_cxx_symbols(self) -> list[tuple[str, str, str]]:
        library = _output(self.tool("g++"), "-print-file-name=libstdc++.so").strip()
        listing = _output(self.tool("nm"), "--dynamic", "--defined-only", library)
        pattern = r" (\w) (\w+)@@(GLIBCXX|CXXABI)_([\d.]+)$"
        return [
            (kind, name, f"{family}_{number}")
            for kind, name, family, number in re.findall(pattern, listing, re.MULTILINE)
            if tuple(map(int, number.split("."))) <= _NEWEST_CXX_VERSIONS[family]
        ]


def _output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
