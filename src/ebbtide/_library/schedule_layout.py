"""Says which pages each step of a replay uses, before most of its buffers have an address.

Short-lived buffers are allocated in *blocks* that start on a page, so that no two blocks share one,
wherever the pool puts them. Where the tiers have no room for that, small blocks do share pages, and
this overstates what they take.
"""

import itertools
from array import array
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from ebbtide._library.backing import AdoptedBacking
from ebbtide._library.buffer import Buffer
from ebbtide._library.schedule import Geometry, Group, Schedule
from ebbtide._planning.planner import LONG_LIVED, PLANNED_USE
from ebbtide._planning.transfers import Span


class Site(NamedTuple):
    """Where a span lies."""

    block: int | None  # None among the long-lived buffers, where `first_page` counts from address 0
    first_page: int
    keys: Group


class Layout:
    def __init__(
        self,
        schedule: Schedule,
        geometry: Geometry,
        long_lived: Mapping[Hashable, Buffer],
        blocks: list[Group],
    ) -> None:
        self._schedule, self._geometry, self.blocks = schedule, geometry, blocks
        self.spans: list[Span] = []
        self.sites: list[Site] = []
        # For each step: the blocks that it allocates, and the spans that it uses.
        self.allocations: list[list[int]] = [[] for _ in schedule.steps]
        self.uses: list[list[int]] = [[] for _ in schedule.steps]

        self._adopted = {
            key for key, buffer in long_lived.items() if isinstance(buffer._home, AdoptedBacking)
        }
        used = {key: buffer for key, buffer in long_lived.items() if key in schedule._uses}
        self._add_spans(None, {key: self._pages_of(buffer) for key, buffer in used.items()})
        places = schedule._places(geometry, self.blocks)
        self.block_pages = [places[block[-1]].pages.stop for block in self.blocks]
        for number, block in enumerate(self.blocks):
            self.allocations[min(schedule._uses[key][0] for key in block)].append(number)
            self._add_spans(number, {key: places[key].pages for key in block})

    def engine_plan(self) -> tuple[bytes, bytes]:
        """The uses in the engine's own form.

        Each step is a tick, and so is each allocation, since that form names a block by its tick.
        """
        page, first_uses = self._geometry.page, array("I")
        uses: list[bytes] = []
        allocated_at: dict[int, int] = {}
        for allocations, spans in zip(self.allocations, self.uses, strict=True):
            for number in allocations:
                allocated_at[number] = len(first_uses)
                first_uses.append(len(uses))
            first_uses.append(len(uses))
            for span in spans:
                block, first, _ = self.sites[span]
                for index in range(first, first + self.spans[span].pages):
                    if block is None:
                        uses.append(PLANNED_USE.pack(index * page, LONG_LIVED, False))
                    else:
                        share = -(-(index << 64) // self.block_pages[block])
                        uses.append(PLANNED_USE.pack(share, allocated_at[block], False))
        return first_uses.tobytes(), b"".join(uses)

    def _pages_of(self, buffer: Buffer) -> range:
        page, padding = self._geometry.page, self._geometry.padding
        last_byte = buffer.address + max(buffer.size + padding, 1) - 1
        return range(buffer.address // page, last_byte // page + 1)

    def _add_spans(self, block: int | None, pages: dict[Hashable, range]) -> None:
        """Cuts the pages wherever the buffers on them change."""
        changes: dict[int, list[Hashable]] = {}
        for key, each in pages.items():
            for cut in each.start, each.stop:
                changes.setdefault(cut, []).append(key)
        present: dict[Hashable, None] = {}
        for start, stop in itertools.pairwise(sorted(changes)):
            for key in changes[start]:
                if pages[key].start == start:
                    present[key] = None
                else:
                    del present[key]
            if present:
                self._add_span(Site(block, start, tuple(present)), stop - start)

    def _add_span(self, site: Site, pages: int) -> None:
        schedule = self._schedule
        span = Span(
            pages,
            uses=sorted({step for key in site.keys for step in schedule._uses[key]}),
            writes={step for key in site.keys for step in schedule._writes.get(key, ())},
            is_long_lived=site.block is None,
            has_home=self._adopted.issuperset(site.keys),
            always_leaves=schedule._offloaded.issuperset(site.keys),
        )
        for step in span.uses:
            self.uses[step].append(len(self.spans))
        self.spans.append(span)
        self.sites.append(site)
