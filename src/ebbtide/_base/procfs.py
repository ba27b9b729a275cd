"""The formats of /proc that several modules read."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from ebbtide._base.sizes import KIB

PROC = Path("/proc")


@dataclass(frozen=True)
class Mount:
    device: int
    root: Path  # the directory of the file system that appears at `point`
    point: Path
    filesystem: str
    source: str
    options: tuple[str, ...]


@dataclass(frozen=True)
class MachineMemory:
    total: int
    free: int
    available: int


def read_text(path: Path | str) -> str:
    """Returns a kernel file's text, or "" if it is missing.

    Processes and cgroups can vanish at any time.
    """
    # Surveys read these many times a second, and file objects would double what that costs.
    try:
        file = os.open(path, os.O_RDONLY)
        try:
            return os.fsdecode(b"".join(iter(lambda: os.read(file, 16 * KIB), b"")))
        finally:
            os.close(file)
    except OSError:
        return ""


def read_counters(path: Path | str, *names: str) -> dict[str, int]:
    """Returns those of `names` that have a `name number` line, as in meminfo or memory.stat."""
    lines = re.findall(rf"\n({'|'.join(names)}):?[ \t]+(\d+)\b", "\n" + read_text(path))
    return {name: int(number) for name, number in lines}


def read_counter(path: Path, name: str) -> int | None:
    return read_counters(path, name).get(name)


def read_meminfo(proc: Path = PROC) -> MachineMemory:
    """Returns the machine's memory in bytes."""
    counters = read_counters(proc / "meminfo", "MemTotal", "MemFree", "MemAvailable")
    total, free = counters["MemTotal"], counters["MemFree"]
    return MachineMemory(total * KIB, free * KIB, counters.get("MemAvailable", free) * KIB)


def read_mounts(proc: Path = PROC) -> list[Mount]:
    """This process's mounts, oldest first."""
    lines = read_text(proc / "self/mountinfo").split("\n")
    return [_parse_mount(line) for line in lines if line]


def _parse_mount(line: str) -> Mount:
    head, _, tail = line.partition(" - ")
    device, root, point = head.split(" ")[2:5]
    filesystem, source, options = tail.split(" ", 2)
    major, minor = device.split(":")
    return Mount(
        device=os.makedev(int(major), int(minor)),
        root=Path(_unescape(root)),
        point=Path(_unescape(point)),
        filesystem=filesystem,
        source=_unescape(source),
        options=tuple(options.split(",")),
    )


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)
