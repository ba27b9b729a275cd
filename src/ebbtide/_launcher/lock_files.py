"""A file for each row of the ledger to lock, where the kernel cannot lock the ledger's bytes."""

import errno
import fcntl
import os
import resource

from ebbtide._base.procfs import PROC
from ebbtide._system.linux import create_memory_file

_SPARE_DESCRIPTORS = 64  # for the launcher's other files


class LockFiles:
    """Their descriptors have consecutive numbers. There is one more than `rows`, for repairs."""

    def __init__(self, max_rows: int) -> None:
        self.first = max(map(int, os.listdir(PROC / "self/fd"))) + 1
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self.rows = min(max_rows, limit - self.first - _SPARE_DESCRIPTORS)
        if self.rows < 2:
            raise OSError(errno.EMFILE, f"ulimit -n is {limit}, too low for the job's lock files")
        self._numbers = range(self.first, self.first + self.rows + 1)
        for number in self._numbers:
            created = create_memory_file("ebbtide-lock")
            if created != number:
                fcntl.fcntl(created, fcntl.F_DUPFD_CLOEXEC, number)
                os.close(created)

    def close(self) -> None:
        os.closerange(self._numbers.start, self._numbers.stop)
