"""The environment that puts the guest library into the program."""

import ctypes
import os
import re
from collections.abc import Mapping
from pathlib import Path

import ebbtide
from ebbtide._console import UsageError
from ebbtide._procfs import PROC, read_text

_GUEST = "libebbtide.so"
_CXX_RUNTIME = "libstdc++.so.6"
_OTHER_ALLOCATORS = re.compile("jemalloc|tcmalloc|mimalloc")
_SEPARATORS = re.compile("[ :]")


def find_guest() -> Path:
    # An editable install spreads the package over two directories.
    for directory in ebbtide.__path__:
        if (guest := Path(directory, _GUEST)).is_file():
            return guest.absolute()
    raise UsageError(
        f"{_GUEST} is missing from {', '.join(ebbtide.__path__)}; install ebbtide again with pip"
    )


def inherited_environment() -> dict[str, str]:
    """The launcher's environment, without the locale that Python sets for itself at start-up."""
    environment = dict(os.environ)
    environment.pop("LC_CTYPE", None)
    for entry in read_text(PROC / "self/environ").split("\0"):
        name, _, value = entry.partition("=")
        if name == "LC_CTYPE":
            environment[name] = value
    return environment


def with_guest(environment: Mapping[str, str], guest: Path) -> dict[str, str]:
    ours = [_loadable_name(guest)]
    inherited = _SEPARATORS.split(environment.get("LD_PRELOAD", ""))
    theirs = [entry for entry in inherited if entry and Path(entry).name != _GUEST]
    # These allocators serve operator new without calling malloc, unless libstdc++'s comes first.
    if any(_OTHER_ALLOCATORS.search(Path(entry).name) for entry in theirs) and _loads(_CXX_RUNTIME):
        ours.append(_CXX_RUNTIME)
    return {
        "ARROW_DEFAULT_MEMORY_POOL": "system",
        **environment,
        "LD_PRELOAD": ":".join(ours + theirs),
    }


def _loadable_name(guest: Path) -> str:
    if not _SEPARATORS.search(str(guest)):
        return str(guest)
    # LD_PRELOAD has no quoting. The descriptor stays open for as long as the launcher runs.
    descriptor = os.open(guest, os.O_RDONLY)
    return str((PROC / "self").resolve() / "fd" / str(descriptor))


def _loads(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True
