"""Gathers the blocks of a trace's processes onto one clock."""

import struct
from array import array
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from ebbtide._base.sizes import TIB
from ebbtide._replay.allocations import Allocations, BadInputError, Column, require_at_most
from ebbtide._tracing.events import EVENT, Kind, unpack
from ebbtide._tracing.sites import Site, parse_site
from ebbtide._tracing.trace_file import Batch, Trace

MAX_EVENTS = 50_000_000
MAX_SAMPLES = 10_000_000
_HIGHEST_ADDRESS = 1024 * TIB
_MAX_BYTES_EVER = 1 << 59
_LONGEST_SITE = 1 << 11
_SITE_CHUNK = struct.Struct("<QQ")


@dataclass(frozen=True)
class Recording:
    trace: Trace
    allocations: Allocations
    microseconds: Column  # of each step
    addresses: Column  # of each block, as is the next
    site_numbers: Column
    sites: list[Site]  # the first is the unknown one


def read_recording(trace: Trace) -> Recording:
    _check_length(trace)
    blocks = _Blocks()
    processes: dict[int, _Process] = {}
    for record in trace.records():
        if isinstance(record, Batch):
            if record.process not in processes:
                processes[record.process] = _Process(record.process, blocks)
            processes[record.process].read(record.events)
    return blocks.recording(trace)


def _check_length(trace: Trace) -> None:
    """Refuses too many events or samples, since a small file can decompress to a great deal."""
    events = samples = 0
    for record in trace.records():
        if isinstance(record, Batch):
            events += len(record.events) // EVENT.size
        else:
            samples += 1
        require_at_most(events, MAX_EVENTS, "events")
        require_at_most(samples, MAX_SAMPLES, "samples")


class _Blocks:
    def __init__(self) -> None:
        self._sizes, self._addresses = array("q"), array("q")
        self._processes, self._site_numbers = array("q"), array("q")
        self._steps, self._times = array("q"), array("q")
        self._sites: dict[Site, int] = {(): 0}
        self._bytes_ever = 0

    def number_site(self, site: Site) -> int:
        return self._sites.setdefault(site, len(self._sites))

    def site_of(self, block: int) -> int:
        return self._site_numbers[block]

    def allocate(self, process: int, address: int, size: int, site: int, now: int) -> int:
        self._bytes_ever += size
        if address + size > _HIGHEST_ADDRESS or self._bytes_ever > _MAX_BYTES_EVER:
            raise BadInputError("it holds addresses or sizes that no job could have")
        block = len(self._sizes)
        self._sizes.append(size)
        self._addresses.append(address)
        self._processes.append(process)
        self._site_numbers.append(site)
        self._steps.append(block)
        self._times.append(now)
        return block

    def free(self, block: int, now: int) -> None:
        self._steps.append(~block)
        self._times.append(now)

    def recording(self, trace: Trace) -> Recording:
        times = np.array(self._times, np.int64)
        order = np.argsort(times, kind="stable")
        allocations = Allocations(
            np.array(self._sizes, np.int64),
            np.array(self._steps, np.int64)[order],
            processes=np.array(self._processes, np.int64),
            page_size=trace.header["page_size"],
        )
        addresses, sites = (
            np.array(each, np.int64) for each in (self._addresses, self._site_numbers)
        )
        return Recording(trace, allocations, times[order], addresses, sites, list(self._sites))


class _Process:
    def __init__(self, number: int, blocks: _Blocks) -> None:
        self._number = number
        self._blocks = blocks
        self._live: dict[int, int] = {}  # from address to block
        self._texts: defaultdict[int, bytes] = defaultdict(bytes)
        self._sites: dict[int, int] = {}  # from this process's numbers to the recording's
        self._now = 0

    def read(self, events: bytes) -> None:
        for kind, address, size, microseconds, site in unpack(events):
            # Threads stamp their events a little out of order.
            self._now = max(self._now, microseconds)
            if kind == Kind.ALLOCATE:
                self._allocate(address, size, self._sites.get(site, 0))
            elif kind == Kind.FREE:
                self._free(address)
            elif kind == Kind.RESIZE and address in self._live:
                self._allocate(address, size, self._blocks.site_of(self._live[address]))
            elif kind == Kind.SITE:
                self._add_site_text(site, _SITE_CHUNK.pack(address, size))
            elif kind == Kind.END:
                for start in list(self._live):
                    self._free(start)

    def _allocate(self, address: int, size: int, site: int) -> None:
        self._free(address)
        self._live[address] = self._blocks.allocate(self._number, address, size, site, self._now)

    def _free(self, address: int) -> None:
        """Ignores a block that was inherited in a fork, which stays counted for the parent."""
        if (block := self._live.pop(address, None)) is not None:
            self._blocks.free(block, self._now)

    def _add_site_text(self, site: int, chunk: bytes) -> None:
        self._texts[site] += chunk
        if 0 in chunk or len(self._texts[site]) >= _LONGEST_SITE:
            self._sites[site] = self._blocks.number_site(parse_site(self._texts.pop(site)))
