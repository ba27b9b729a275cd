"""Writes synthetic traces."""

import struct

from ebbtide._base.console import Console
from ebbtide._tracing.events import Event, Kind
from ebbtide._tracing.trace_file import TraceWriter
from support import GIB, MIB

PAGE = 2 * MIB
BASE = 1 << 44
UNPAGEABLE = 30 * MIB


class TraceBuilder:
    """Each step takes a millisecond. Offsets are from the start of a process's space."""

    def __init__(self, path, **header):
        fields = {"budget_bytes": 256 * MIB, "page_size": PAGE, "microseconds": 1000} | header
        self.writer = TraceWriter(path, fields, Console())
        self.now = 1000
        self._sites = {}

    def start(self, process):
        self.add(process, Kind.START, 100 + process, 1)
        self.add(process, Kind.SPACE, BASE, 512 * GIB)

    def add(self, process, kind, address, size=0, site=0):
        self.now += 1000
        self.writer.add_events(process, Event(kind, address, size, self.now, site).pack())

    def allocate(self, process, offset, size, text=None):
        if text is not None and (process, text) not in self._sites:
            self._sites[process, text] = number = len(self._sites) + 1
            data = text.encode()
            for words in struct.iter_unpack("<QQ", data + bytes(16 - len(data) % 16)):
                self.add(process, Kind.SITE, *words, number)
        self.add(process, Kind.ALLOCATE, BASE + offset, size, self._sites.get((process, text), 0))

    def free(self, process, offset, size):
        self.add(process, Kind.FREE, BASE + offset, size)

    def touch(self, process, offset, size, kind=Kind.WRITE):
        for address in range(BASE + offset, BASE + offset + size, PAGE):
            self.add(process, kind, address)

    def sample(self, **fields):
        self.writer.add_sample({"microseconds": self.now, "unpageable_bytes": UNPAGEABLE} | fields)

    def close(self, **ending):
        self.sample()
        self.writer.close({"exit_status": 0} | ending)
