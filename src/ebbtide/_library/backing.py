"""Keeps a buffer and its backing, the caller's array, in agreement when either changes.

The public API and the native handle call that array the buffer's *home*.

`Buffer.offload` *lends* the array to the caller, who may change it. The buffer's next use takes it
back and sees those changes, even in pages that a view or a pin has kept in memory meanwhile.

Such a page can still be written through that view. So a dirty one is *watched* during the loan: it
is saved, and its digest tells later which of the two copies has changed.

A page is named by the offset at which the buffer enters it. Nothing waits for the caller's streams
under a backing's lock, since one of their tasks may need that lock.
"""

import contextlib
import hashlib
import threading
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from ebbtide import _device
from ebbtide._base.errors import Error
from ebbtide._library.arguments import Bytes, address_of
from ebbtide._library.engine import Point
from ebbtide._library.streams import TO_DEVICE, TO_HOST
from ebbtide._library.views import array_over

if TYPE_CHECKING:
    from ebbtide._library.buffer import Buffer

Pages = dict[int, bool]  # whether each is dirty


class Backing(ABC):
    """The buffer's native lease owns this, so it must keep no reference to the buffer."""

    def __init__(self, buffer: "Buffer", array: Bytes) -> None:
        self.array = array
        self.lent = False
        self.loans = 0  # how many there have been
        self._engine, self._address, self._label = buffer._engine, buffer.address, buffer._label()
        self._watched: dict[int, bytes] = {}  # the digest of each page when both copies agreed
        self._conflict: str | None = None
        self._queued_save: Point | None = None
        self._lock = threading.RLock()

    def lend(self, buffer: "Buffer") -> None:
        """Brings the array up to date, and leaves it to the caller."""
        self._wait_for_streams(buffer)
        is_viewed = buffer._is_pinned()
        if is_viewed and self._is_dirty(buffer):
            self._wait_for_tasks()
        was_missed = is_viewed and self._shows_old_bytes(buffer)
        with self._holding(buffer) as pages:
            self.lent, self.loans = True, self.loans + 1
            self._save_watched(pages)
            self._begin_loan(buffer, pages, is_viewed)
        buffer._offload()
        self._raise_conflict()
        if was_missed:
            self.refresh(buffer)
            raise Error(
                f"the array behind {self._label} was changed, but a view or a pin from before the "
                "change went on showing the old bytes; take a new one after each change"
            )

    def expect_save(self, end: Point) -> None:
        """Later uses wait for a queued save, so that the array does not get their writes too."""
        self._queued_save = end
        self._engine.expect_write(address_of(self.array), self.array.size, end)

    def before_use(self, buffer: "Buffer", *, write: bool) -> None:
        """Takes the array back, if it is lent."""
        if (end := self._queued_save) is not None and self._engine.current_worker() is None:
            self._engine.wait(end)
        if self.lent:
            self.refresh(buffer, ends_loan=True)

    def refresh(self, buffer: "Buffer", *, ends_loan: bool = False) -> None:
        """Makes the buffer show what the lent array holds now."""
        self._wait_for_streams(buffer)
        if buffer._is_pinned() and self._shows_old_bytes(buffer):
            self._wait_for_tasks()
        with self._holding(buffer, write=True) as pages:
            if not self.lent:
                return
            self._save_watched(pages)
            self._reload(buffer, pages)
            if ends_loan:
                self._end_loan(buffer)
                self._watched.clear()
                self.lent = False
        self._raise_conflict()

    def replace(self, buffer: "Buffer", source: Bytes) -> None:
        """Gives both the array and the buffer new contents."""
        if self.lent and buffer._is_pinned():
            self.refresh(buffer)
        self.lend(buffer)
        self.array[:] = source
        self.refresh(buffer, ends_loan=True)

    def save(self, buffer: "Buffer") -> None:
        """Copies to the array the writes that the engine would not save by itself."""
        if self._watched:
            self._wait_for_streams(buffer)
            with self._holding(buffer) as pages:
                self._save_watched(pages)
        self._raise_conflict()

    @abstractmethod
    def _is_dirty(self, buffer: "Buffer") -> bool:
        """Whether a live view or pin may be writing the buffer."""

    @abstractmethod
    def _holding(
        self, buffer: "Buffer", *, write: bool = False
    ) -> contextlib.AbstractContextManager[Pages]:
        """Takes the lock, and pins the pages that the engine cannot save or load by itself."""

    @abstractmethod
    def _begin_loan(self, buffer: "Buffer", pages: Pages, is_viewed: bool) -> None: ...

    @abstractmethod
    def _reload(self, buffer: "Buffer", pages: Pages) -> None: ...

    @abstractmethod
    def _end_loan(self, buffer: "Buffer") -> None: ...

    # A stream's task skips these waits, since later work on its stream must run after it.

    def _wait_for_streams(self, buffer: "Buffer") -> None:
        if self._engine.current_worker() is None:
            buffer._wait_for_streams()

    def _wait_for_tasks(self) -> None:
        if self._engine.current_worker() is None:
            self._engine.wait_for_tasks()

    def _shows_old_bytes(self, buffer: "Buffer") -> bool:
        if not self.lent:
            return False
        with self._holding(buffer) as pages:
            return self.lent and any(self._is_stale(*page) for page in pages.items())

    def _is_stale(self, offset: int, dirty: bool) -> bool:
        if offset in self._watched:
            return _digest(self._part(offset)) != self._watched[offset]
        return not dirty and not np.array_equal(self._read(offset), self._part(offset))

    def _save_page(self, offset: int, *, watch: bool) -> None:
        part = self._part(offset)
        part[:] = self._read(offset)
        if watch:
            self._watched[offset] = _digest(part)

    def _save_watched(self, pinned: Pages) -> None:
        for offset in list(self._watched):
            if offset in pinned:
                self._save_if_written(offset)
            else:
                del self._watched[offset]  # it was saved as its last pin ended

    def _save_if_written(self, offset: int) -> None:
        page, part = self._read(offset).copy(), self._part(offset)
        if (digest := _digest(page)) == self._watched[offset]:
            return
        if _digest(part) in (self._watched[offset], digest):
            part[:] = page
        else:
            self._conflict = (
                f"since {self._label} was offloaded, both its array and a view of it have changed "
                f"bytes {offset:,} to {offset + part.size:,}. The array's are kept; write through "
                "only one of them between offload() and the buffer's next use"
            )
        self._watched[offset] = digest

    def _raise_conflict(self) -> None:
        conflict, self._conflict = self._conflict, None
        if conflict is not None:
            raise Error(conflict)

    def _part(self, offset: int) -> Bytes:
        page = self._engine.page_size
        return self.array[offset : offset + page - (self._address + offset) % page]

    def _pages_under(self, start: int, size: int) -> list[int]:
        page = self._engine.page_size
        first = start - (self._address + start) % page
        return [max(offset, 0) for offset in range(first, start + size, page)] if size else []

    def _pin(self, buffer: "Buffer", pages: Iterable[int], *, write: bool = False) -> _device.Pin:
        """Unlike other pins, this one does not end the loan."""
        parts = [(buffer, offset, self._part(offset).size, write) for offset in pages]
        return _device.pin(self._engine, parts, None, 0)

    def _read(self, offset: int) -> Bytes:
        address, size = self._address + offset, self._part(offset).size
        if self._engine.host_addressable:
            return array_over(None, address, size, writable=False)
        page = np.empty(size, np.uint8)
        self._engine.copy_now(address_of(page), address, size, TO_HOST)
        return page

    def _load_page(self, offset: int) -> None:
        part = self._part(offset)
        self._engine.copy_now(self._address + offset, address_of(part), part.size, TO_DEVICE)
        if offset in self._watched:
            self._watched[offset] = _digest(part)


class AdoptedBacking(Backing):
    """The engine loads and saves an adopted buffer, except for the pages that are pinned.

    It is told that watched pages are clean, so that it never saves them over the caller's changes.
    """

    def before_unpin(self, start: int, size: int, stream: int) -> list[int]:
        """The native code calls this while pages are watched, since they may be dropped next.

        Returns those that the engine must save itself.
        """
        engine = self._engine
        unsaved: list[int] = []
        if engine.forked:
            return unsaved
        if stream != 0:
            with contextlib.suppress(Error):  # a closed stream has finished
                engine.wait((stream, engine.record(stream)))
        with self._lock:
            known = self._conflict
            for offset in self._pages_under(start - self._address, size):
                if offset not in self._watched:
                    continue
                if engine.host_addressable or not engine.closing:
                    self._save_if_written(offset)
                elif not self._is_stale(offset, False):
                    unsaved.append(offset)  # a closed accelerator has no stream to copy on
            conflict = self._conflict
        if conflict is not None and known is None:  # there may be no later use to raise it
            warnings.warn(conflict, RuntimeWarning, stacklevel=1)
        return unsaved

    def _is_dirty(self, buffer: "Buffer") -> bool:
        return bool(self._watched) or any(dirty for _, dirty in buffer._pinned_pages())

    @contextlib.contextmanager
    def _holding(self, buffer: "Buffer", *, write: bool = False) -> Iterator[Pages]:
        self._engine.require_open()
        with self._lock:
            pages = dict(buffer._pinned_pages())
            pin = self._pin(buffer, pages)
            try:
                yield pages
            finally:
                pin.release()

    def _begin_loan(self, buffer: "Buffer", pages: Pages, is_viewed: bool) -> None:
        dirty = [offset for offset in pages if pages[offset] and offset not in self._watched]
        if not dirty:
            return
        buffer._report_unpins(True)
        for offset in dirty:
            self._save_page(offset, watch=True)
            buffer._set_dirty(offset, False)
        # A pin that was handed to a stream ends without a callback, so one of ours outlasts each.
        for point in buffer._pending():
            self._engine.keep(self._pin(buffer, dirty), *point)

    def _reload(self, buffer: "Buffer", pages: Pages) -> None:
        buffer._offload()  # a plan may have read pages ahead while the array was changing
        for offset in [offset for offset in pages if self._is_stale(offset, pages[offset])]:
            buffer._set_dirty(offset, True)  # a clean page is read-only
            try:
                self._load_page(offset)
            finally:
                buffer._set_dirty(offset, False)

    def _end_loan(self, buffer: "Buffer") -> None:
        for offset in self._watched:
            buffer._set_dirty(offset, True)
        buffer._report_unpins(False)


class CopiedBacking(Backing):
    """For a member of a group that has buffers with no home too, and shares pages with them.

    The engine cannot load or save it page by page, so this class copies all of it.
    """

    def __init__(self, buffer: "Buffer", array: Bytes) -> None:
        super().__init__(buffer, array)
        self._written = False

    def before_use(self, buffer: "Buffer", *, write: bool) -> None:
        if write and not self.array.flags.writeable:
            self._engine.read_only(buffer.name)
        super().before_use(buffer, write=write)
        self._written |= write

    def save(self, buffer: "Buffer") -> None:
        super().save(buffer)
        if self._written:
            self._wait_for_streams(buffer)
            is_viewed = buffer._is_pinned()
            with self._holding(buffer) as pages:
                for offset in pages:
                    if pages[offset]:
                        self._save_page(offset, watch=False)
                self._written &= is_viewed

    def _is_dirty(self, buffer: "Buffer") -> bool:
        return self._written or bool(self._watched)

    @contextlib.contextmanager
    def _holding(self, buffer: "Buffer", *, write: bool = False) -> Iterator[Pages]:
        is_needed = write or self._is_dirty(buffer) or buffer._is_pinned()
        offsets = self._pages_under(0, self.array.size if is_needed else 0)
        # before the lock, since it may wait for streams
        pin = self._pin(buffer, offsets, write=write)
        try:
            with self._lock:
                yield dict.fromkeys(offsets, self._written)
        finally:
            pin.release()

    def _begin_loan(self, buffer: "Buffer", pages: Pages, is_viewed: bool) -> None:
        if not is_viewed:
            self._watched.clear()
        for offset in pages:
            if pages[offset]:
                self._save_page(offset, watch=is_viewed)
        self._written = False

    def _reload(self, buffer: "Buffer", pages: Pages) -> None:
        for offset in pages:
            if offset not in self._watched or self._is_stale(offset, False):
                self._load_page(offset)

    def _end_loan(self, buffer: "Buffer") -> None:
        self._written = bool(self._watched)


def _digest(page: Bytes) -> bytes:
    return hashlib.sha256(page.data).digest()
