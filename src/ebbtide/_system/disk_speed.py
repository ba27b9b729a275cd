"""Times a directory's disk as the pager uses it.

That is in whole huge pages, several at a time, past the page cache, and in space that has been used
before.
"""

import contextlib
import ctypes
import errno
import mmap
import os
import random
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from ebbtide._core import HUGE_PAGE
from ebbtide._system.spill_file import ask_for_direct_io, buffers_direct_io, create_spill_file

_MAX_PAGES = 128
_TRANSFERS_AT_ONCE = 4
_LONGEST_SECONDS = 1


@dataclass(frozen=True)
class DiskSpeed:
    read_bytes_per_second: int
    write_bytes_per_second: int
    direct: bool = True  # whether the file system has O_DIRECT, and honours it


def measure_disk(directory: Path) -> DiskSpeed:
    """Takes a few seconds and leaves nothing behind. Raises OSError if it cannot write there."""
    disk = os.statvfs(directory)
    room = disk.f_bavail * disk.f_frsize // HUGE_PAGE // 4 if disk.f_blocks else _MAX_PAGES
    pages = max(min(room, _MAX_PAGES), 1)
    with create_spill_file(directory) as file, _huge_page() as source, _huge_page() as target:
        source[:] = random.randbytes(HUGE_PAGE)  # some file systems compress
        descriptor = file.fileno()
        direct = ask_for_direct_io(file) and not buffers_direct_io(directory)

        def write(index: int) -> None:
            os.pwritev(descriptor, [source], index * HUGE_PAGE)
            if not direct:
                os.fdatasync(descriptor)

        def read(index: int) -> None:
            os.preadv(descriptor, [target], index * HUGE_PAGE)

        # The first pass makes the file system, and a virtual disk, find room for the pages.
        pages, _ = _transfer(write, pages, threads=1)
        _, writing = _transfer(write, pages, _TRANSFERS_AT_ONCE)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        _, reading = _transfer(read, pages, _TRANSFERS_AT_ONCE)
    return DiskSpeed(reading, writing, direct)


@contextlib.contextmanager
def _huge_page() -> Iterator[memoryview]:
    with mmap.mmap(-1, 2 * HUGE_PAGE, flags=mmap.MAP_PRIVATE) as memory:
        with contextlib.suppress(OSError):  # the kernel may have no huge pages
            memory.madvise(mmap.MADV_HUGEPAGE)
        start = -ctypes.addressof(ctypes.c_char.from_buffer(memory)) % HUGE_PAGE
        with memoryview(memory)[start : start + HUGE_PAGE] as page:
            page[0] = 0
            yield page


def _transfer(move: Callable[[int], None], pages: int, threads: int) -> tuple[int, int]:
    """Moves pages from the first, while time lasts. Returns how many, and the bytes a second."""
    started = time.perf_counter()

    def move_if_in_time(index: int) -> bool:
        if is_in_time := index == 0 or time.perf_counter() - started < _LONGEST_SECONDS:
            move(index)
        return is_in_time

    try:
        with ThreadPoolExecutor(threads) as pool:
            moved = sum(pool.map(move_if_in_time, range(pages)))
    except RuntimeError:  # no thread could be started
        raise BlockingIOError(errno.EAGAIN, os.strerror(errno.EAGAIN)) from None
    return moved, int(moved * HUGE_PAGE / (time.perf_counter() - started))
