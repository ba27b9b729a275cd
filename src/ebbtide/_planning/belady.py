"""The disk traffic of a pager that knows the future, and evicts the page needed last."""

import heapq
from array import array
from collections.abc import Callable, Iterator

from ebbtide._tracing.events import Kind, unpack

_READ, _WRITE, _ALLOCATE, _FREE = range(4)


class References:
    """One process's events as reads, writes, allocations and frees of pages.

    Each reference is linked to the next one of the same page.
    """

    def __init__(self, events: bytes, page_size: int) -> None:
        self._page_size = page_size
        self._live_bytes: dict[int, int] = {}
        self._pages, self._times, self._actions = array("Q"), array("Q"), bytearray()
        for page, action, microseconds in self._translate(events):
            self._pages.append(page)
            self._actions.append(action)
            self._times.append(microseconds)
        never = len(self._pages)
        self._next = array("Q", [never]) * never
        upcoming: dict[int, int] = {}
        for index in reversed(range(never)):
            self._next[index] = following = upcoming.get(self._pages[index], never)
            if self._actions[index] == _ALLOCATE:
                if following == never or self._actions[following] != _READ:
                    continue
                # The page was still accessible when it was allocated again, so its write caused no
                # event.
                self._actions[index] = _WRITE
            upcoming[self._pages[index]] = index

    def transfers(self, frames_at: Callable[[int], int]) -> Iterator[tuple[int, bool]]:
        """Yields the time of each page's transfer, and whether it is a write.

        A free counts as a use, since a page that stays in memory until it is freed needs no write.
        """
        next_use: dict[int, int] = {}  # of the pages in memory
        furthest: list[tuple[int, int]] = []  # a heap, which may hold outdated entries
        dirty: set[int] = set()
        on_disk: set[int] = set()
        for page, action, now, upcoming in zip(
            self._pages, self._actions, self._times, self._next, strict=True
        ):
            if action == _ALLOCATE:
                continue
            if action == _FREE:
                next_use.pop(page, None)
                dirty.discard(page)
                on_disk.discard(page)
                continue
            if page not in next_use:
                if page in on_disk:
                    yield now, False
                elif action == _READ:
                    continue  # it holds zeros or a mapped file, and takes no frame
                frames = frames_at(now)
                while len(next_use) >= frames:
                    use, victim = heapq.heappop(furthest)
                    if next_use.get(victim) == -use:
                        del next_use[victim]
                        if victim in dirty:
                            dirty.remove(victim)
                            on_disk.add(victim)
                            yield now, True
            if action == _WRITE:
                dirty.add(page)
            next_use[page] = upcoming
            heapq.heappush(furthest, (-upcoming, page))
            if len(furthest) > 4 * len(next_use) + 1024:
                furthest = sorted((-use, page) for page, use in next_use.items())

    def _translate(self, events: bytes) -> Iterator[tuple[int, int, int]]:
        sizes: dict[int, int] = {}
        for kind, address, size, now, _ in unpack(events):
            freed: list[int] | range = []
            if kind == Kind.READ:
                yield address // self._page_size, _READ, now
            elif kind in (Kind.WRITE, Kind.FIRST_WRITE):
                yield address // self._page_size, _WRITE, now
            elif kind == Kind.ALLOCATE or (kind == Kind.RESIZE and address in sizes):
                for page in self._occupy(address, size, 1):
                    yield page, _ALLOCATE, now
                freed = self._occupy(address, sizes.get(address, 0), -1)
                sizes[address] = size
            elif kind == Kind.FREE:
                freed = self._occupy(address, sizes.pop(address, 0), -1)
            elif kind in (Kind.ZERO, Kind.DISCARD):
                freed = range(-(-address // self._page_size), (address + size) // self._page_size)
            for page in freed:
                yield page, _FREE, now

    def _occupy(self, start: int, size: int, sign: int) -> list[int]:
        """Adds or removes a block.

        Returns the pages that gain their first live byte, or lose their last.
        """
        changed = []
        end = start + size
        while start < end:
            page = start // self._page_size
            stop = min(end, (page + 1) * self._page_size)
            before = self._live_bytes.pop(page, 0)
            if after := before + sign * (stop - start):
                self._live_bytes[page] = after
            if not (before and after):
                changed.append(page)
            start = stop
        return changed
