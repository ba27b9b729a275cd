"""A program's steps, declared ahead: what lives when, and how much memory that takes."""

import itertools
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ebbtide._library.arguments import Size, to_bytes

_HOST_ALIGNMENT = 64

Group = tuple[Hashable, ...]


@dataclass(frozen=True, init=False)
class Step:
    """The keys of the buffers that one step reads, and of those that it writes."""

    read: tuple[Hashable, ...]
    write: tuple[Hashable, ...]

    def __init__(self, *, read: Iterable[Hashable] = (), write: Iterable[Hashable] = ()) -> None:
        object.__setattr__(self, "read", keys_of(read, "read"))
        object.__setattr__(self, "write", keys_of(write, "write"))


class Geometry(NamedTuple):
    page: int
    alignment: int
    padding: int

    def rounded(self, size: int) -> int:
        return -(-max(size, 1) // self.alignment) * self.alignment


class Place(NamedTuple):
    """Where a buffer lies in its group, which starts on a page or else fits within one."""

    group: int
    offset: int
    pages: range


class Schedule:
    """Steps that run in order, again and again, over buffers of known sizes.

    A buffer that is read before it is written, or is named in `keep`, is long-lived. Any other
    lives from its first use to its last. Each of `groups` lies back to back. Those in `offload`
    are offloaded whenever the next step does not use them, whatever the budget.
    """

    def __init__(
        self,
        sizes: Mapping[Hashable, Size],
        steps: Iterable[Step],
        *,
        keep: Iterable[Hashable] = (),
        groups: Iterable[Iterable[Hashable]] = (),
        offload: Iterable[Hashable] = (),
    ) -> None:
        self._sizes = {key: to_bytes(size, f"the size of {key!r}") for key, size in sizes.items()}
        self._steps = tuple(steps)
        self._uses: dict[Hashable, list[int]] = {}  # the steps, in order
        self._writes: dict[Hashable, list[int]] = {}
        self._long_lived = set(self._known(keep, "keep"))
        self._offloaded = set(self._known(offload, "offload"))
        for index, step in enumerate(self._steps):
            if not isinstance(step, Step):
                raise TypeError(f"step {index} must be a Step, not {type(step).__name__}")
            self._long_lived.update(key for key in step.read if key not in self._uses)
            for key in self._known(step.read + step.write, f"step {index}"):
                self._uses.setdefault(key, []).append(index)
            for key in step.write:
                self._writes.setdefault(key, []).append(index)

        self._groups = [group for each in groups if (group := self._known(each, "a group"))]
        grouped: set[Hashable] = set()
        for key in itertools.chain(*self._groups):
            if key in grouped:
                raise ValueError(f"{key!r} is in two groups; join them into one")
            if key not in self._uses and key not in self._long_lived:
                raise ValueError(f"{key!r} is in a group, but no step uses it")
            grouped.add(key)
        needed = (self._uses.keys() | self._long_lived) - grouped
        self._groups += [(key,) for key in self._sizes if key in needed]

    @property
    def steps(self) -> tuple[Step, ...]:
        return self._steps

    def least_budget(self, page_size: Size = "2MiB") -> int:
        """What the largest step pins, with each buffer or group rounded up to pages.

        It is enough for that page size and for any smaller one. That is on the host:
        accelerators align and pad further, so allow them a page more for each buffer of a step.
        """
        return self._least_budget(_geometry(page_size))[0]

    def peak(self, page_size: Size = "2MiB") -> int:
        """The most that is alive at once, rounded likewise: the budget that needs no offload."""
        return self._peak(_geometry(page_size))

    def _peak(self, geometry: Geometry) -> int:
        places = self._places(geometry)
        changes = [0] * (len(self._steps) + 2)
        for group in self._groups:
            lifetimes = [self._lifetime(key) for key in group]
            # Neighbours may share a page, so a group counts in full while any member lives.
            pages = places[group[-1]].pages.stop
            changes[min(lifetime.start for lifetime in lifetimes)] += pages
            changes[max(lifetime.stop for lifetime in lifetimes)] -= pages
        return max(itertools.accumulate(changes)) * geometry.page

    def _lifetime(self, key: Hashable) -> range:
        if key in self._long_lived:
            return range(len(self._steps) + 1)
        return range(self._uses[key][0], self._uses[key][-1] + 1)

    def _places(
        self, geometry: Geometry, groups: Iterable[Group] | None = None
    ) -> dict[Hashable, Place]:
        places = {}
        for number, group in enumerate(self._groups if groups is None else groups):
            offset = 0
            for key in group:
                last_byte = offset + max(self._sizes[key] + geometry.padding, 1) - 1
                pages = range(offset // geometry.page, last_byte // geometry.page + 1)
                places[key] = Place(number, offset, pages)
                offset += geometry.rounded(self._sizes[key])
        return places

    def _least_budget(self, geometry: Geometry) -> tuple[int, str]:
        """Returns the least budget in bytes, and the step or group that needs it."""
        places = self._places(geometry)
        needs = [(1, "an empty schedule")]
        for index, step in enumerate(self._steps):
            used = sorted({places[key] for key in step.read + step.write}, key=lambda p: p[:2])
            shared = sum(
                max(a.pages.stop - b.pages.start, 0)
                for a, b in itertools.pairwise(used)
                if a.group == b.group
            )
            needs.append((sum(len(place.pages) for place in used) - shared, f"step {index}"))
        needs += [(places[group[-1]].pages.stop, repr(group[0])) for group in self._groups]
        pages, what = max(needs, key=lambda need: need[0])
        return pages * geometry.page, what

    def _known(self, keys: Iterable[Hashable], where: str) -> tuple[Hashable, ...]:
        keys = keys_of(keys, where)
        for key in keys:
            if key not in self._sizes:
                raise ValueError(f"{where} names {key!r}, which has no size")
        return keys


def keys_of(keys: Iterable[Hashable], what: str) -> tuple[Hashable, ...]:
    """Returns the keys in order, without repeats."""
    if isinstance(keys, str | bytes):
        raise TypeError(f"{what} must be a list of keys, not the one key {keys!r}")
    return tuple(dict.fromkeys(keys))


def _geometry(page_size: Size) -> Geometry:
    page = to_bytes(page_size, "page_size")
    if page.bit_count() != 1 or page < _HOST_ALIGNMENT:
        raise ValueError(f"page_size must be a power of two, like '2MiB', and is {page:,}")
    return Geometry(page, _HOST_ALIGNMENT, 0)
