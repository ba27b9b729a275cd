"""Times a directory's disk as the pager uses it: in whole pages, bypassing the page cache."""

import mmap
import os
import random
import time
from dataclasses import dataclass
from pathlib import Path

from ebbtide._core import HUGE_PAGE
from ebbtide._system.spill_file import ask_for_direct_io, buffers_direct_io, create_spill_file

_MAX_PAGES = 128
_LONGEST_SECONDS = 1


@dataclass(frozen=True)
class DiskSpeed:
    read_bytes_per_second: int
    write_bytes_per_second: int
    direct: bool = True  # whether the file system has O_DIRECT, and honours it


def measure_disk(directory: Path) -> DiskSpeed:
    """Takes a second or two and leaves nothing behind. Raises OSError if it cannot write there."""
    disk = os.statvfs(directory)
    room = disk.f_bavail * disk.f_frsize // HUGE_PAGE // 4 if disk.f_blocks else _MAX_PAGES
    with (
        create_spill_file(directory) as file,
        mmap.mmap(-1, HUGE_PAGE, flags=mmap.MAP_PRIVATE) as page,
    ):
        page.write(random.randbytes(HUGE_PAGE))  # some file systems compress
        descriptor = file.fileno()
        direct = ask_for_direct_io(file) and not buffers_direct_io(directory)

        started, pages = time.perf_counter(), 0
        while pages == 0 or (pages < min(room, _MAX_PAGES) and _since(started) < _LONGEST_SECONDS):
            os.pwritev(descriptor, [page], pages * HUGE_PAGE)
            pages += 1
            if not direct:
                os.fdatasync(descriptor)
        writing = _since(started)

        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        started = time.perf_counter()
        for index in range(pages):
            os.preadv(descriptor, [page], index * HUGE_PAGE)
        reading = _since(started)
    return DiskSpeed(int(pages * HUGE_PAGE / reading), int(pages * HUGE_PAGE / writing), direct)


def _since(started: float) -> float:
    return time.perf_counter() - started
