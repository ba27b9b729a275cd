"""Keeps room in the cgroup for the job's code and other mapped files.

Those are page cache, which the kernel drops when frames fill the limit. If the headroom cannot hold
the part that is in use, the job reads its own code from disk over and over, and all but stops.
"""

from ebbtide._system.limits import CacheMisses

# The kernel reads far around each missing page, so most of what comes back was not needed.
_ROOM_PER_REREAD_BYTE = 1 / 8
_HALF_LIFE_SECONDS = 60
# Room that no mapped page fills is of no use, as once a model's weights have all been copied.
_HALF_LIFE_WHILE_EMPTY_SECONDS = 1


class CodeRoom:
    def __init__(self, misses: CacheMisses, now: float) -> None:
        self._misses = misses
        self._updated = now
        self._bytes = 0.0

    def update(self, misses: CacheMisses, mapped_bytes: int, now: float, max_bytes: int) -> int:
        """Returns the room to keep. It grows while mapped pages are read again, and then fades."""
        seconds = now - self._updated
        filled = min(self._bytes, mapped_bytes)
        empty = (self._bytes - filled) * 0.5 ** (seconds / _HALF_LIFE_WHILE_EMPTY_SECONDS)
        self._bytes = filled * 0.5 ** (seconds / _HALF_LIFE_SECONDS) + empty
        # A file that is only read() again causes no major fault, and needs no room.
        if misses.major_faults > self._misses.major_faults:
            reread = misses.reread_bytes - self._misses.reread_bytes
            self._bytes += reread * _ROOM_PER_REREAD_BYTE
        self._bytes = max(min(self._bytes, max_bytes), 0)
        self._misses, self._updated = misses, now
        return int(self._bytes)
