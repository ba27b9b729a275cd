"""Derives page sizes, headroom and spill capacity from a budget and a disk."""

import os
from pathlib import Path

from ebbtide._base.procfs import PROC, read_text
from ebbtide._base.sizes import GIB, KIB, MIB
from ebbtide._core import HUGE_PAGE
from ebbtide._system.ulimits import largest_file

_DEFAULT_MAPPING_LIMIT = 65530
_PROGRAM_MAPPINGS = 12000
_MAX_SLOTS = 1 << 22
_LARGEST_SUBPAGE = 64 * KIB


def headroom_for(budget: int) -> int:
    """The bytes kept free for code pages, kernel memory, and growth between two measurements."""
    return min(16 * MIB + budget // 25, GIB)


def page_size_for(budget: int) -> int:
    """Doubles the page size until the budget's frames fit the kernel's limit on mappings."""
    page_size = HUGE_PAGE
    while budget // page_size > max_frames():
        page_size *= 2
    return page_size


def max_frames() -> int:
    """Each frame can take one mapping, and the hole beside it another."""
    return mapping_limit() // 4


def mapped_subpages_for(budget: int, page_size: int) -> tuple[int, int]:
    """Returns the size of subpages that take mappings, and how many there is room for."""
    spare = mapping_limit() - 2 * budget // page_size - _PROGRAM_MAPPINGS
    max_count = max(spare // 2, 0)
    size = os.sysconf("SC_PAGE_SIZE")
    while 2 * size * max_count <= budget and 2 * size <= min(_LARGEST_SUBPAGE, page_size // 4):
        size *= 2
    return size, max_count if 4 * size <= page_size else 0


def journals_for(rows: int, journal_bytes: int) -> int:
    """How many processes can have a journal.

    The file is sparse, but RLIMIT_FSIZE limits its length.
    """
    largest = largest_file()
    return rows if largest is None else min(rows, largest // journal_bytes)


def mapping_limit() -> int:
    limit = read_text(PROC / "sys/vm/max_map_count").strip()
    return int(limit) if limit.isdigit() else _DEFAULT_MAPPING_LIMIT


def slots_for(directory: Path, spill_limit: int | None, page_size: int) -> int:
    """How many pages the spill file may ever hold."""
    disk = os.statvfs(directory)
    limits = [_MAX_SLOTS * page_size]
    if disk.f_blocks != 0:  # some network file systems do not know their size
        limits.append(disk.f_blocks * disk.f_frsize)
    if spill_limit is not None:
        limits.append(spill_limit)
    # Writing past this limit would kill the writer with SIGXFSZ.
    if (largest := largest_file()) is not None:
        limits.append(largest)
    return min(limits) // page_size


def spill_capacity(descriptor: int, max_bytes: int) -> int:
    """How large an open spill file could grow, given the space that is free on its disk now."""
    disk = os.fstatvfs(descriptor)
    if disk.f_blocks == 0:
        return max_bytes
    return min(max_bytes, os.fstat(descriptor).st_blocks * 512 + disk.f_bavail * disk.f_frsize)
