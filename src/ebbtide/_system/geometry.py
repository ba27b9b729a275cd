"""The sizes that follow from a budget and a disk."""

import os
import resource
from pathlib import Path

from ebbtide._base.procfs import PROC, read_text
from ebbtide._base.sizes import GIB, KIB, MIB
from ebbtide._core import HUGE_PAGE, MAX_SUBPAGES

_USUAL_MAPPING_LIMIT = 65530
_PROGRAM_MAPPINGS = 12000
_MOST_SLOTS = 1 << 22
_LARGEST_PIECE = 64 * KIB


def headroom_for(budget: int) -> int:
    """Room for code pages, the kernel's own memory, and growth between two measurements."""
    return min(16 * MIB + budget // 25, GIB)


def page_size_for(budget: int) -> int:
    """Each frame can take a mapping, and the hole beside it another."""
    most_frames = mapping_limit() // 4
    page_size = HUGE_PAGE
    while budget // page_size > most_frames:
        page_size *= 2
    return page_size


def pieces_for(budget: int, page_size: int) -> tuple[int, int]:
    """The size of a split page's pieces, and how many the mappings left over allow."""
    spare = mapping_limit() - 2 * budget // page_size - _PROGRAM_MAPPINGS
    most = min(max(spare // 2, 0), MAX_SUBPAGES)
    size = os.sysconf("SC_PAGE_SIZE")
    while 2 * size * most <= budget and 2 * size <= min(_LARGEST_PIECE, page_size // 4):
        size *= 2
    return size, most if 4 * size <= page_size else 0


def journals_for(rows: int, journal_bytes: int) -> int:
    """How many processes can have a journal. The file is sparse, but its length is limited."""
    largest_file = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    if largest_file == resource.RLIM_INFINITY:
        return rows
    return min(rows, largest_file // journal_bytes)


def mapping_limit() -> int:
    limit = read_text(PROC / "sys/vm/max_map_count").strip()
    return int(limit) if limit.isdigit() else _USUAL_MAPPING_LIMIT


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
