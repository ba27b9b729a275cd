"""Moves a replay's pages as planned, and keeps the caller from getting too far ahead of streams.

Queued work pins its pages. A caller that queued all that fits would leave the engine no choice of
victim, so it waits until the pages that are meant to leave can do so.

Results never depend on any of this: pins bring in whatever is missing, and the engine evicts by
itself when something else takes the room.
"""

import time
from collections import deque
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from ebbtide._library.buffer import Buffer
from ebbtide._library.engine import Engine, Point
from ebbtide._library.schedule_layout import Layout
from ebbtide._planning.transfers import TransferPlanner, Transfers

# A stream that the run was not given may itself be waiting for the run to end.
_PATIENCE_SECONDS = 1.0


class _Departure(NamedTuple):
    """Pages that are to be evicted or have been freed, but that queued work still pins."""

    points: list[Point]
    pages: range
    is_freed: bool


class Pager:
    """Pages are named by their address, divided by the page size."""

    def __init__(
        self, engine: Engine, layout: Layout, buffers: Mapping[Hashable, Buffer], least_frames: int
    ) -> None:
        self._engine, self._layout, self._buffers = engine, layout, buffers
        self._page, self._least_frames = engine.page_size, least_frames
        self._engine_plan = layout.engine_plan()
        self._first_pages = [0] * len(layout.blocks)
        self._departures: deque[_Departure] = deque()
        self._departing: dict[int, _Departure] = {}  # by page, until a step uses that again
        self._saves: deque[tuple[list[Point], range]] = deque()  # of pages that queued work pins
        self._others_pins = 0
        self._given_up: set[int] = set()  # the streams that have outlasted the patience
        self._planner: TransferPlanner | None = None
        self._planned_from: list[int] | None = None
        self._transfers = Transfers()

    def begin_run(self, streams: set[int]) -> None:
        engine, self._streams = self._engine, streams
        self._given_up -= streams
        self._finish_departures()
        if not self._departures:  # or the pins may be those of the last run
            self._others_pins = engine.totals()["pinned_bytes"]
        frames = max((engine.budget() - self._others_pins) // self._page, self._least_frames)
        if self._planner is None or self._planner.frames != frames:
            self._planner = TransferPlanner(self._layout.spans, len(self._layout.uses), frames)
            self._planned_from = None
        resident = [self._resident_pages(span) for span in range(len(self._layout.spans))]
        if resident != self._planned_from:
            self._transfers, self._planned_from = self._planner.plan(resident), resident
        self._frames = frames
        self._first_tick: int | None = engine.ticks()
        self._earlier_tasks = set(engine.last_tasks_with_views())
        # The progress through the loads: those that have begun, and those that steps have needed.
        self._next_load = self._begun_of_next = self._pages_begun = 0
        self._next_needed = self._pages_needed = 0
        self._depart(-1)

    def allocated(self, block: int, address: int) -> None:
        self._first_pages[block] = address // self._page
        self._engine.tick(address, self._layout.block_pages[block] * self._page)

    def make_room(self, step: int) -> None:
        """Call this before the step is pinned."""
        engine, loads = self._engine, self._transfers.loads
        # The engine takes an offer only after it has taken the one before, at a pin.
        if self._first_tick is not None and engine.offer(self._first_tick, *self._engine_plan):
            self._first_tick = None
        engine.tick(0, 0)
        while self._next_needed < len(loads) and (load := loads[self._next_needed]).step == step:
            self._pages_needed += self._layout.spans[load.span].pages - load.kept
            self._next_needed += 1
        if self._next_load < self._next_needed:  # the pin loads the rest
            self._next_load, self._begun_of_next = self._next_needed, 0
            self._pages_begun = self._pages_needed
        if self._departing:
            for span in self._layout.uses[step]:
                for page in self._pages(span):
                    self._departing.pop(page, None)
        self._finish_departures()
        # A task must not wait for a stream, which may itself be waiting for the task.
        while self._departures and self._room(step) < 0 and engine.current_worker() is None:
            for point in self._departures[0].points:
                self._wait(point)
            self._finish_departures()

    def load_ahead(self, step: int) -> None:
        """Call this once the step is pinned, so that it has the first claim on frames."""
        loads = self._transfers.loads
        room = min(self._room(step), self._transfers.loadable[step] - self._pages_begun)
        while room > 0 and self._next_load < len(loads):
            load = loads[self._next_load]
            if load.left_after >= step:
                return
            if self._layout.spans[load.span].always_leaves and load.step > step + 1:
                return
            rest = self._pages(load.span)[load.kept + self._begun_of_next :]
            pages = rest[:room]
            for page in pages if self._departing else ():
                self._departing.pop(page, None)  # there is room for it to stay after all
            self._engine.load_soon(pages.start * self._page, len(pages) * self._page)
            room -= len(pages)
            self._pages_begun += len(pages)
            self._begun_of_next += len(pages)
            if pages == rest:
                self._next_load, self._begun_of_next = self._next_load + 1, 0

    def after_step(self, step: int) -> None:
        """Call this when the step's pin has been released, and before its buffers are freed."""
        for number in self._layout.uses[step]:
            span = self._layout.spans[number]
            is_freed = not span.is_long_lived and step == span.uses[-1]
            if is_freed and (points := self._work_on(number)):
                self._defer(_Departure(points, self._pages(number), is_freed=True))
        self._depart(step)
        for number, unsaved in self._transfers.saving.get(step, {}).items():
            kept = self._transfers.leaving.get(step, {}).get(number)
            self._saves.append((self._work_on(number), self._pages(number)[unsaved:kept]))
        self._begin_saves()

    def _begin_saves(self) -> None:
        while self._saves and all(map(self._is_over, self._saves[0][0])):
            pages = self._saves.popleft()[1]
            self._engine.save_soon(pages.start * self._page, len(pages) * self._page)

    def _depart(self, step: int) -> None:
        for span, kept in self._transfers.leaving.get(step, {}).items():
            pages = self._pages(span)[kept:]
            if points := self._work_on(span):
                self._defer(_Departure(points, pages, is_freed=False))
            else:
                self._engine.evict_soon(pages.start * self._page, len(pages) * self._page)

    def _defer(self, departure: _Departure) -> None:
        self._departures.append(departure)
        self._departing.update(dict.fromkeys(departure.pages, departure))

    def _wait(self, point: Point) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while point[0] not in self._given_up and not self._engine.reached(*point, True):
            if point[0] not in self._streams and time.monotonic() > deadline:
                self._given_up.add(point[0])

    def _is_over(self, point: Point) -> bool:
        return point[0] in self._given_up or self._engine.reached(*point, False)

    def _finish_departures(self) -> None:
        engine, departures = self._engine, self._departures
        while departures and all(map(self._is_over, departures[0].points)):
            departure = departures.popleft()
            for page in departure.pages:
                if self._departing.get(page) is departure:
                    del self._departing[page]
                    if not departure.is_freed:
                        engine.evict_soon(page * self._page, self._page)
        self._begin_saves()

    def _work_on(self, span: int) -> list[Point]:
        """The points at which the queued work on the span ends."""
        keys = self._layout.sites[span].keys
        buffers = [each for key in keys if (each := self._buffers.get(key)) and each.allocated]
        points = dict(sorted(point for buffer in buffers for point in buffer._pending()))
        if points or not any(buffer._is_pinned() for buffer in buffers):
            return list(points.items())
        return list(set(self._engine.last_tasks_with_views()) - self._earlier_tasks)

    def _room(self, step: int) -> int:
        loaded_early = self._pages_begun - self._pages_needed
        return self._frames - self._transfers.occupied[step] - loaded_early - len(self._departing)

    def _pages(self, span: int) -> range:
        block, first, _ = self._layout.sites[span]
        first += 0 if block is None else self._first_pages[block]
        return range(first, first + self._layout.spans[span].pages)

    def _resident_pages(self, span: int) -> int:
        if not self._layout.spans[span].is_long_lived:
            return 0
        pages = self._pages(span)
        resident = self._engine.resident_bytes(pages.start * self._page, len(pages) * self._page)
        departing = sum(page in self._departing for page in pages) if self._departing else 0
        return max(resident // self._page - departing, 0)
