"""Builds the environment that loads libebbtide.so into the program."""

import contextlib
import ctypes
import os
import re
import stat
from collections.abc import Mapping
from pathlib import Path

import ebbtide
from ebbtide._base.console import UsageError
from ebbtide._base.procfs import PROC, read_text

_LIBRARY_NAME = "libebbtide.so"
_CXX_RUNTIME = "libstdc++.so.6"
_OTHER_ALLOCATORS = re.compile("jemalloc|tcmalloc|mimalloc")
_SEPARATORS = re.compile("[ :]")
_SPECIAL_CHARACTERS = re.compile("[ :$]")  # the loader also expands $LIB and the like


def find_preload_library() -> Path:
    # An editable install spreads the package over two directories.
    for directory in ebbtide.__path__:
        if (library := Path(directory, _LIBRARY_NAME)).is_file():
            return library.absolute()
    raise UsageError(
        f"{_LIBRARY_NAME} is missing from {', '.join(ebbtide.__path__)}; "
        "install ebbtide again with pip"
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


def with_preload(environment: Mapping[str, str], library: Path) -> dict[str, str]:
    ours = [_loadable_name(library)]
    inherited = _SEPARATORS.split(environment.get("LD_PRELOAD", ""))
    others = [entry for entry in inherited if entry and Path(entry).name != _LIBRARY_NAME]
    # These allocators serve operator new without calling malloc, unless libstdc++'s comes first.
    if any(_OTHER_ALLOCATORS.search(Path(entry).name) for entry in others) and _loads(_CXX_RUNTIME):
        ours.append(_CXX_RUNTIME)
    return {
        "ARROW_DEFAULT_MEMORY_POOL": "system",
        **environment,
        "LD_PRELOAD": ":".join(ours + others),
    }


def _loadable_name(library: Path) -> str:
    """Returns a path to the library that LD_PRELOAD, which has no quoting, can hold.

    That may be a symbolic link. It is left in place, for processes that outlive the launcher.
    """
    if not _SPECIAL_CHARACTERS.search(str(library)):
        return str(library)
    parents = dict.fromkeys([os.environ.get("TMPDIR", "/tmp"), "/tmp", "/var/tmp", "/dev/shm"])
    for parent in parents:
        if Path(parent).is_absolute() and not _SPECIAL_CHARACTERS.search(parent):
            with contextlib.suppress(OSError):
                return str(_link_to(library, Path(parent, f"ebbtide-{os.geteuid()}")))
    raise UsageError(
        f"LD_PRELOAD cannot name {library}, because of a space, colon or dollar sign, and no link "
        f"to it can be made in {', '.join(parents)}; set TMPDIR to a writable directory without "
        "those characters, or install ebbtide in one"
    )


def _link_to(library: Path, links: Path) -> Path:
    # Imported here because few launches get this far, and it is slow to load.
    import hashlib

    directory = links / hashlib.sha256(os.fsencode(library)).hexdigest()[:16]
    for each in (links, directory):
        each.mkdir(0o755, exist_ok=True)
        # Whoever can write here chooses the code that the job loads.
        found = each.lstat()
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o022:
            raise PermissionError(f"others can write to {each}")
    # The link is made again each time, so that no cleaner of old files removes one in use.
    fresh = directory / os.urandom(8).hex()
    fresh.symlink_to(library)
    return fresh.replace(directory / _LIBRARY_NAME)


def _loads(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True
