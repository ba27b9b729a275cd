"""The library's exceptions. Arguments of the wrong kind raise TypeError or ValueError instead."""

from collections.abc import Sequence

from ebbtide._base.totals import Holder


class Error(Exception):
    """The base of the library's exceptions."""

    __module__ = "ebbtide"


# With its bases in the other order, this class cannot be unpickled once Dask has loaded tblib.
class OutOfMemory(MemoryError, Error):
    """A request cannot be met. No buffer has lost its contents."""

    __module__ = "ebbtide"

    def __init__(
        self,
        message: str,
        requested_bytes: int = 0,
        budget_bytes: int = 0,
        pinned_bytes: int = 0,
        holders: Sequence[Holder] = (),
    ) -> None:
        super().__init__(message)
        self.requested_bytes = requested_bytes
        self.budget_bytes = budget_bytes
        self.pinned_bytes = pinned_bytes
        self.holders = tuple(holders)


class AlreadyAllocated(Error):
    """The buffer, or the key, already has memory."""

    __module__ = "ebbtide"


class NotAllocated(Error):
    """The buffer has been freed, or was never allocated."""

    __module__ = "ebbtide"


class Closed(Error):
    """The device or the stream has been closed."""

    __module__ = "ebbtide"
