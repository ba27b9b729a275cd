"""Chooses which of a replay's buffers lie back to back, so that little of each page is wasted.

A *tail* is what a buffer has beyond its whole pages. The tails in a block add up to a page at most.
So in any order, no buffer touches more pages than it would alone, and the least budget holds.
"""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from ebbtide._library.schedule import Geometry, Group, Schedule


@dataclass
class _Block:
    keys: list[Hashable] = field(default_factory=list)
    size: int = 0
    tails: int = 0
    first_end: int = 0  # of its buffers' lifetimes
    last_end: int = 0


def pack(
    schedule: Schedule, geometry: Geometry, groups: Iterable[Group], largest: int
) -> list[Group]:
    """Joins buffers that are first used close together, and are used alike, up to `largest` bytes.

    The lifetimes on a page leave no gap, so a page is never alive when none of its buffers is.
    """
    alone: list[Group] = []
    blocks: list[_Block] = []
    filling: dict[Hashable, _Block] = {}
    for group in sorted(groups, key=lambda group: schedule._uses.get(group[0], [0])[0]):
        key = group[0]
        if len(group) > 1 or key in schedule._offloaded or key not in schedule._uses:
            alone.append(group)
            continue
        size, lifetime = geometry.rounded(schedule._sizes[key]), schedule._lifetime(key)
        if (tail := size % geometry.page) == 0:
            alone.append(group)
            continue
        is_small, kind = size < geometry.page, _kind_of(schedule, key)
        block = filling.get((is_small, kind))
        if (
            block is None
            or block.tails + tail + geometry.padding > geometry.page
            or block.size + size + geometry.padding > largest
            # Small buffers are all on one page, and a large one may share a page with any other.
            or lifetime.start > (block.last_end if is_small else block.first_end)
        ):
            block = filling[is_small, kind] = _Block(first_end=lifetime.stop)
            blocks.append(block)
        block.keys.append(key)
        block.size, block.tails = block.size + size, block.tails + tail
        block.first_end = min(block.first_end, lifetime.stop)
        block.last_end = max(block.last_end, lifetime.stop)
    # Blocks start on a page. Freed from the end, they leave no other room in a shared one.
    return alone + [
        tuple(sorted(block.keys, key=lambda key: -schedule._lifetime(key).stop)) for block in blocks
    ]


def _kind_of(schedule: Schedule, key: Hashable) -> Hashable:
    if key in schedule._long_lived:
        return len(schedule._uses[key]).bit_length(), key in schedule._writes
    return len(schedule._lifetime(key)).bit_length() // 2
