"""NumPy arrays over raw addresses, each keeping its owner alive."""

import numpy as np

from ebbtide import _device
from ebbtide._library.arguments import Bytes


class _Export:
    """The base object of an array.

    It keeps the memory's owner alive until the last array is gone.
    """

    __slots__ = ("__array_interface__", "_owner")

    def __init__(self, owner: object, address: int, size: int, writable: bool) -> None:
        self._owner = owner
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (size,),
            "data": (address, not writable),
        }


def array_over(owner: object, address: int, size: int, *, writable: bool) -> Bytes:
    return np.asarray(_Export(owner, address, size, writable))


def holds_pin(candidate: object) -> bool:
    """Whether this is a buffer's view, or a part of one."""
    while isinstance(candidate, np.ndarray | tuple):
        # Some NumPy versions make the base a pair of the exporter and its interface.
        candidate = candidate.base if isinstance(candidate, np.ndarray) else (*candidate, None)[0]
    return isinstance(candidate, _Export) and isinstance(candidate._owner, _device.Pin)
