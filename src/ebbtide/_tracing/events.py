"""What a process records of its memory, as native/prediction/journal.hpp lays it out."""

import struct
import time
from collections.abc import Iterator
from typing import NamedTuple

from ebbtide import _core

# The fields are the address, the size, `microseconds << 8 | kind`, and the site.
EVENT = struct.Struct("<QQQI4x")


Kind = _core.EventKind


class Event(NamedTuple):
    kind: int  # a Kind, unless a later release wrote it
    address: int
    size: int
    microseconds: int = 0  # of the monotonic clock
    site: int = 0

    def pack(self) -> bytes:
        return EVENT.pack(self.address, self.size, self.microseconds << 8 | self.kind, self.site)


def microseconds_now() -> int:
    """Reads the clock that events and samples share."""
    return time.monotonic_ns() // 1000


def unpack(events: bytes) -> Iterator[Event]:
    for address, size, stamp, site in EVENT.iter_unpack(events):
        yield Event(stamp & 0xFF, address, size, stamp >> 8, site)


def kinds_of(events: bytes) -> bytes:
    """Returns one byte for each event's kind, which costs far less than unpacking them."""
    return events[16 :: EVENT.size]
