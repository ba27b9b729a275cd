"""Reads weights from the files that they were mapped from, without making them resident.

`from_pretrained`, safetensors and `torch.load(mmap=True)` give tensors that map their file
privately. A page of such a tensor stays in the process once it has been read, and cannot safely be
dropped, since a write may have made it the only copy. So weights that still equal their file are
read through a second, read-only mapping, whose pages can be dropped at any time.
"""

import bisect
import contextlib
import ctypes
import mmap
import os
import re
import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ebbtide._base.procfs import PROC, read_text
from ebbtide._library.arguments import Bytes, address_of

_FILE_MAPPING = re.compile(r"^(\w+)-(\w+) \S+ (\w+) (\S+ \d+) +(/.*)$", re.MULTILINE)
# The top bits of a page's entry in pagemap.
_FLAGS_SHIFT = 61
_PRESENT, _OF_A_FILE = 4, 1
_ENTRY_BYTES = 8
_MADV_PAGEOUT = 21
# A kernel that streams a weight at the speed of memory reads some 10 MiB in this time.
_DROP_INTERVAL_SECONDS = 0.001

_libc = ctypes.CDLL(None)


class _FileMapping(NamedTuple):
    start: int
    end: int
    offset: int
    identity: str  # the device and the inode
    path: str


class FileWeights:
    """Finds which of `weights` can be read from a file. None may change while this is open."""

    def __init__(self, weights: Mapping[str, Bytes]) -> None:
        self._copies: dict[_FileMapping, mmap.mmap | None] = {}
        self._places: dict[str, tuple[mmap.mmap, int, int]] = {}
        mappings = _file_mappings()
        # Without a working pagemap, nothing shows that a weight still equals its file.
        with contextlib.suppress(OSError), open(PROC / "self/pagemap", "rb", 0) as pagemap:
            if not _shows_writes(pagemap.fileno()):
                return
            for key, weight in weights.items():
                start = address_of(weight)
                mapping = _mapping_at(mappings, start)
                if (
                    mapping is not None
                    and start + weight.size <= mapping.end
                    and _is_left_in_its_file(pagemap.fileno(), weight)
                    and (copy := self._copy_of(mapping)) is not None
                    and start - mapping.start + weight.size <= len(copy)
                ):
                    self._places[key] = copy, start - mapping.start, weight.size
                    _page_out(weight)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # Each mapping goes with the last array over it, which a traceback may still hold.
        self._places.clear()
        self._copies.clear()

    def get(self, key: str) -> Bytes | None:
        """The weight's bytes in its file, if they are there. Read them only within `reading`."""
        if key not in self._places:
            return None
        copy, offset, size = self._places[key]
        return np.frombuffer(copy, np.uint8, size, offset)

    @contextlib.contextmanager
    def reading(self, keys: Iterable[str], allowance: int) -> Iterator[None]:
        """Drops the weights' pages afterwards; and all along, if they exceed `allowance` bytes."""
        places = [self._places[key] for key in keys if key in self._places]
        ended = threading.Event()

        def drop() -> None:
            for copy in {copy for copy, _, _ in places}:
                with contextlib.suppress(OSError):  # mlockall() keeps them
                    copy.madvise(mmap.MADV_DONTNEED)  # all, since a fault maps neighbours too

        def keep_dropping() -> None:
            while not ended.wait(_DROP_INTERVAL_SECONDS):
                drop()

        with contextlib.ExitStack() as stack:
            stack.callback(drop)
            if sum(size for _, _, size in places) > allowance:
                thread = threading.Thread(target=keep_dropping, name="ebbtide weights", daemon=True)
                thread.start()
                stack.callback(thread.join)
                stack.callback(ended.set)
            yield

    def _copy_of(self, mapping: _FileMapping) -> mmap.mmap | None:
        if mapping not in self._copies:
            self._copies[mapping] = _map_again(mapping)
        return self._copies[mapping]


def _file_mappings() -> list[_FileMapping]:
    return [
        _FileMapping(int(start, 16), int(end, 16), int(offset, 16), identity, path)
        for start, end, offset, identity, path in _FILE_MAPPING.findall(
            read_text(PROC / "self/maps")
        )
    ]


def _mapping_at(mappings: list[_FileMapping], address: int) -> _FileMapping | None:
    index = bisect.bisect(mappings, address, key=lambda mapping: mapping.start) - 1
    return mappings[index] if index >= 0 and address < mappings[index].end else None


def _page_flags(pagemap: int, memory: Bytes) -> NDArray[np.uint64]:
    first = address_of(memory) // mmap.PAGESIZE
    pages = -(-(address_of(memory) + memory.size) // mmap.PAGESIZE) - first
    entries = os.pread(pagemap, pages * _ENTRY_BYTES, first * _ENTRY_BYTES)
    if len(entries) != pages * _ENTRY_BYTES:
        raise OSError("pagemap is cut short")
    return np.frombuffer(entries, np.uint64) >> np.uint64(_FLAGS_SHIFT)


def _shows_writes(pagemap: int) -> bool:
    written = np.frombuffer(mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE), np.uint8)
    written[0] = 1
    return bool(_page_flags(pagemap, written)[0] == _PRESENT)


def _is_left_in_its_file(pagemap: int, weight: Bytes) -> bool:
    """Whether no page has been written, and some are not resident yet."""
    flags = _page_flags(pagemap, weight)
    is_absent = flags == 0
    return bool(is_absent.any() and (is_absent | (flags == _PRESENT | _OF_A_FILE)).all())


def _page_out(weight: Bytes) -> None:
    """Loaders leave the start of each weight resident. This advice can lose no contents."""
    start = address_of(weight) - address_of(weight) % mmap.PAGESIZE
    size = address_of(weight) + weight.size - start
    _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), _MADV_PAGEOUT)


def _map_again(mapping: _FileMapping) -> mmap.mmap | None:
    """Returns None if the path no longer leads to the file that is mapped."""
    try:
        if not os.path.isfile(mapping.path):
            return None
        with open(mapping.path, "rb", 0) as file:
            size = min(
                mapping.end - mapping.start, os.fstat(file.fileno()).st_size - mapping.offset
            )
            copy = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ, offset=mapping.offset)
    except (OSError, ValueError, OverflowError):
        return None
    # On overlay and btrfs file systems, stat() and the list of mappings disagree about the device.
    found = _mapping_at(_file_mappings(), address_of(np.frombuffer(copy, np.uint8)))
    return copy if found is not None and found.identity == mapping.identity else None
