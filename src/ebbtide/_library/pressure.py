"""Gives idle memory back when the machine, or the container, runs short."""

import contextlib
import os
import threading
import time
import weakref
from typing import Protocol

from ebbtide._base.errors import Error
from ebbtide._base.procfs import read_meminfo
from ebbtide._base.sizes import GIB
from ebbtide._system.limits import CgroupLimit, detect_limits

_PAUSE_SECONDS = 0.2
_LOW_MEMORY_DIVISOR = 8
_AMPLE_BYTES = 4 * GIB


class Cache(Protocol):
    def trim(self) -> object: ...


def available_bytes() -> int:
    """How much more memory this process could take."""
    return _available(detect_limits().cgroup)


def _available(cgroup: CgroupLimit | None) -> int:
    available = read_meminfo().available
    if cgroup is not None:
        available = min(available, cgroup.limit - cgroup.unreclaimable_bytes())
    return max(available, 0)


class _PressureMonitor:
    """Trims each cache when memory is short. Its thread runs only while there is a cache."""

    def __init__(self) -> None:
        self.reset()
        os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self._caches: dict[int, weakref.ref[Cache]] = {}
        self._lock = threading.RLock()
        self._running = False

    def add(self, cache: Cache) -> None:
        with self._lock:
            self._caches[id(cache)] = weakref.ref(cache)
            if not self._running:
                with contextlib.suppress(RuntimeError):  # no more threads: trim() still works
                    threading.Thread(target=self._run, name="ebbtide pressure", daemon=True).start()
                    self._running = True

    def remove(self, cache: Cache) -> None:
        with self._lock:
            self._caches.pop(id(cache), None)

    def _run(self) -> None:
        limits = detect_limits()
        whole = limits.installed if limits.cgroup is None else limits.cgroup.limit
        while self._keeps_running():
            time.sleep(_PAUSE_SECONDS)
            if _available(limits.cgroup) < min(whole // _LOW_MEMORY_DIVISOR, _AMPLE_BYTES):
                self._trim()

    def _keeps_running(self) -> bool:
        with self._lock:
            self._caches = {key: ref for key, ref in self._caches.copy().items() if ref()}
            self._running = bool(self._caches)
            return self._running

    def _trim(self) -> None:
        for reference in self._caches.copy().values():
            try:
                if cache := reference():
                    cache.trim()
            except Error:  # closed meanwhile
                continue


pressure_monitor = _PressureMonitor()
