"""The formats of /proc that several modules read."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

PROC = Path("/proc")


@dataclass(frozen=True)
class Mount:
    device: int
    root: Path  # the directory of the file system that appears at `point`
    point: Path
    filesystem: str
    source: str
    options: tuple[str, ...]


def read_text(path: Path) -> str:
    """A kernel file's text. Empty if it is missing: processes and cgroups vanish at any time."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def read_counters(path: Path) -> dict[str, int]:
    """The `name number` lines of a file such as meminfo or memory.stat."""
    rows = (line.split() for line in read_text(path).splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}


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
