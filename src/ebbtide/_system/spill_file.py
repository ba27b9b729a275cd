"""Makes unnamed files to spill to, and finds out where a file system really keeps their bytes."""

import contextlib
import ctypes
import fcntl
import mmap
import os
import struct
import tempfile
import time
from io import FileIO
from pathlib import Path

from ebbtide._base.procfs import PROC, read_counter
from ebbtide._base.sizes import KIB, MIB
from ebbtide._system.capabilities import has_process_counters, is_switched_off

_GET_FLAGS, _SET_FLAGS = 0x80086601, 0x40086602  # FS_IOC_GETFLAGS and FS_IOC_SETFLAGS
_NO_COPY_ON_WRITE = 0x00800000
_CACHE_SAMPLE_BYTES = 64 * KIB
_RAM_SAMPLE_BYTES = MIB
_SANDBOX_COUNT_SECONDS = 1.05  # gVisor may answer with a count that is a second old


def create_spill_file(directory: Path | None) -> FileIO:
    """Raises OSError if it cannot write there."""
    file = tempfile.TemporaryFile(dir=directory, buffering=0)  # noqa: SIM115
    # Otherwise btrfs needs new space to overwrite a slot, which a full disk does not have.
    with contextlib.suppress(OSError):
        (flags,) = struct.unpack_from("i", fcntl.ioctl(file, _GET_FLAGS, bytes(8)))
        fcntl.ioctl(file, _SET_FLAGS, struct.pack("i4x", flags | _NO_COPY_ON_WRITE))
    return file


def ask_for_direct_io(file: FileIO) -> bool:
    try:
        fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)
    except OSError:
        return False
    return True


def buffers_direct_io(directory: Path) -> bool:
    """Whether the file system accepts O_DIRECT, and goes through the page cache all the same."""
    if is_switched_off("direct_io"):
        return True
    try:
        with create_spill_file(directory) as file, mmap.mmap(-1, _CACHE_SAMPLE_BYTES) as sample:
            if not ask_for_direct_io(file):
                return False
            sample.write(b"\1" * len(sample))
            os.pwritev(file.fileno(), [sample], 0)
            os.preadv(file.fileno(), [sample], 0)
            return _is_cached(file)
    except (OSError, ValueError):  # the job meets a real failure itself, and explains it
        return False


def keeps_files_in_ram(directory: Path) -> bool:
    """For an overlay, whose upper layer cannot be named from inside a container.

    Raises OSError if no file can be made there.
    """
    sample = b"\1" * _RAM_SAMPLE_BYTES  # made first, since gVisor counts it together with files
    with create_spill_file(directory) as file:
        try:
            before = _bytes_in_ram_files()
            file.write(sample)
            with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
                touched = len(mapped[:: mmap.PAGESIZE]) * mmap.PAGESIZE
                growth = _bytes_in_ram_files() - before
        except (OSError, ValueError):
            return False
    return 3 * touched <= 4 * growth <= 6 * touched


def _bytes_in_ram_files() -> int:
    if not has_process_counters():  # gVisor counts its tmpfs here
        time.sleep(_SANDBOX_COUNT_SECONDS)
        return (read_counter(PROC / "meminfo", "AnonPages") or 0) * KIB
    exact = read_counter(PROC / "self/smaps_rollup", "Pss_Shmem")
    return (exact or read_counter(PROC / "self/status", "RssShmem") or 0) * KIB


def _is_cached(file: FileIO) -> bool:
    with mmap.mmap(file.fileno(), 0) as mapped:
        start = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(mapped)))
        states = ctypes.create_string_buffer(len(mapped) // mmap.PAGESIZE)
        ctypes.CDLL(None).mincore(start, ctypes.c_size_t(len(mapped)), states)
    return any(state & 1 for state in states.raw)
