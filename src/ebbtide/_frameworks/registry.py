"""The devices that frameworks allocate from. A process has one set, which all frameworks share."""

import functools
import os
import threading
import warnings
from dataclasses import dataclass
from typing import Any

from ebbtide import _plugins
from ebbtide._base.errors import Error
from ebbtide._base.sizes import MIB, TIB
from ebbtide._base.totals import Stats
from ebbtide._frameworks.learner import Learner
from ebbtide._library.arguments import Size, to_bytes, to_count
from ebbtide._library.device import Device
from ebbtide._library.options import connect
from ebbtide._library.pressure import available_bytes

# A framework's pluggable allocator is made from this library and these two symbols.
ENTRY_POINTS = (_plugins.__file__, "ebbtide_allocate", "ebbtide_free")

# Each page that moves costs driver calls, whatever its size. But neighbours on a page come and go
# together, so the budget must still hold many pages.
_MIN_PAGES_IN_BUDGET = 1024
_LARGEST_CHOSEN_PAGE = 32 * MIB


@dataclass(eq=False)
class FrameworkDevice:
    """An open device, and the allocator through which frameworks use it."""

    index: int
    device: Device
    allocator: _plugins.Allocator
    full_budget: int
    host_cache_bytes: int

    @functools.cached_property
    def learner(self) -> Learner:
        """Learning starts with the first operator that is pinned."""
        return Learner(self.device._engine)


class DeviceRegistry:
    """Opens each device at its first use, since a driver context on each would waste memory."""

    def __init__(self) -> None:
        self.opened: tuple[FrameworkDevice, ...] = ()
        self.offload_budget: Size | None = None
        self._kind: str | None = None
        self._options: dict[str, Any] = {}
        self._lock = threading.RLock()

    def configure(self, kind: str, **options: Any) -> None:
        """Chooses how devices open. `options` are those of `Device`; None leaves one as it is."""
        with self._lock:
            if self._kind not in (None, kind):
                raise Error(f"this process allocates on {self._kind} already, so not on {kind}")
            given = {name: value for name, value in options.items() if value is not None}
            for name, value in given.items():
                if name != "spill_dir":
                    to_bytes(value, name, whole=TIB)  # refuse a bad size now, not at first use
                if self.opened and self._options.get(name) != value:
                    raise Error(f"{name} can be chosen only before a device's first allocation")
            self._kind = kind
            self._options |= given
            _plugins.set_opener(self.open)

    def is_chosen(self, option: str) -> bool:
        return bool(self.opened) or option in self._options

    def find(self, index: int) -> FrameworkDevice | None:
        return next((entry for entry in self.opened if entry.index == index), None)

    def open(self, index: int) -> FrameworkDevice:
        if entry := self.find(index):
            return entry
        with self._lock:
            if entry := self.find(index):
                return entry
            if self._kind is None:
                raise Error("ebbtide is not this framework's allocator yet: call install() first")
            name = f"{self._kind}:{index}"
            options = dict(self._options)
            if self.offload_budget is not None and "page_size" not in options:
                options["page_size"] = _page_size_for(name, self.offload_budget)
            cache = to_bytes(options.pop("host_cache", 0), "host_cache", whole=available_bytes())
            device = Device(name, host_cache=cache, **options)
            full_budget = device.budget
            if self.offload_budget is not None:
                device.budget = _limited(self.offload_budget, full_budget)
            allocator = _plugins.attach(index, device._engine.share(), name)
            entry = FrameworkDevice(index, device, allocator, full_budget, cache)
            self.opened += (entry,)
            if self.offload_budget is not None:
                allocator.start_paging([])
            _make_peers(entry, self.opened[:-1])
            return entry

    def stats(self, index: int) -> Stats:
        return self.open(to_count(index, "device")).device.stats()

    def start_offloading(self, budget: Size, tensors: list[int]) -> None:
        """`tensors` are the addresses of blocks that only operators use."""
        with self._lock:
            self.offload_budget = budget
            for entry in self.opened:
                entry.allocator.start_paging(tensors)
                entry.device.budget = _limited(budget, entry.full_budget)

    def stop_offloading(self) -> bool:
        """Makes every block resident again. False, with offloading still on, if some do not fit."""
        with self._lock:
            for entry in self.opened:
                entry.device.budget = entry.full_budget
            if all(entry.allocator.stop_paging() for entry in self.opened):
                self.offload_budget = None
                return True
            for entry in self.opened:
                entry.allocator.start_paging([])
            return False

    def _forget_after_fork(self) -> None:
        """A forked child, such as a data loader's worker, cannot use the devices."""
        self._inherited = self.opened
        self.opened, self.offload_budget = (), None
        self._lock = threading.RLock()


def _page_size_for(name: str, budget: Size) -> int:
    engine = connect(name)
    largest = min(_limited(budget, engine.free_bytes) // _MIN_PAGES_IN_BUDGET, _LARGEST_CHOSEN_PAGE)
    return max(1 << largest.bit_length() >> 1, engine.smallest_page_size)


def _make_peers(new: FrameworkDevice, others: tuple[FrameworkDevice, ...]) -> None:
    """PyTorch copies between devices without telling the allocator that it will."""
    strangers = [
        other.device.name
        for other in others
        if not (other.allocator.admit_peer(new.index) and new.allocator.admit_peer(other.index))
    ]
    if strangers:
        warnings.warn(
            f"with ebbtide as the allocator, {new.device.name} and {', '.join(strangers)} cannot "
            "reach each other's memory; copy between them through the host",
            RuntimeWarning,
            stacklevel=1,
        )


def _limited(budget: Size, full_budget: int) -> int:
    return min(to_bytes(budget, "budget", whole=full_budget), full_budget)


devices = DeviceRegistry()
os.register_at_fork(after_in_child=devices._forget_after_fork)
