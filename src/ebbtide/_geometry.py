"""The sizes that follow from a budget and a disk."""

import os
import resource
from pathlib import Path

from ebbtide._procfs import PROC, read_text
from ebbtide._sizes import GIB, MIB

HUGE_PAGE = 2 * MIB
_USUAL_MAPPING_LIMIT = 65530
_MOST_SLOTS = 1 << 22


def headroom_for(budget: int) -> int:
    """Room for code pages, the kernel's own memory, and growth between two measurements."""
    return min(16 * MIB + budget // 25, GIB)


def page_size_for(budget: int) -> int:
    """Each frame can take a mapping, and the hole beside it another."""
    limit = read_text(PROC / "sys/vm/max_map_count").strip()
    most_frames = (int(limit) if limit.isdigit() else _USUAL_MAPPING_LIMIT) // 4
    page_size = HUGE_PAGE
    while budget // page_size > most_frames:
        page_size *= 2
    return page_size


def slots_for(directory: Path, spill_limit: int | None, page_size: int) -> int:
    """How many pages the spill file may ever hold."""
    disk = os.statvfs(directory)
    limits = [_MOST_SLOTS * page_size]
    if disk.f_blocks != 0:  # some network file systems do not know their size
        limits.append(disk.f_blocks * disk.f_frsize)
    if spill_limit is not None:
        limits.append(spill_limit)
    # Writing past this limit would kill the writer with SIGXFSZ.
    if (largest_file := resource.getrlimit(resource.RLIMIT_FSIZE)[0]) != resource.RLIM_INFINITY:
        limits.append(largest_file)
    return min(limits) // page_size


def spill_capacity(descriptor: int, most: int) -> int:
    """How large an open spill file could grow on its disk as that is now."""
    disk = os.fstatvfs(descriptor)
    if disk.f_blocks == 0:
        return most
    return min(most, os.fstat(descriptor).st_blocks * 512 + disk.f_bavail * disk.f_frsize)
