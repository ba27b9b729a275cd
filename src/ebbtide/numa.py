"""The machine's NUMA nodes, and one shared arena on each."""

import os
import threading
from typing import TYPE_CHECKING

from ebbtide._system.numa_nodes import Node, check_node, nodes

if TYPE_CHECKING:
    from ebbtide._library.device import Device

__all__ = ["Node", "arena", "check_node", "nodes"]

_arenas: dict[int | None, "Device"] = {}
_locks: dict[int, threading.Lock] = {}  # by process id, since a fork may inherit a held lock


def arena(node: int | None = None) -> "Device":
    """The process's one host device on that node, or unbound; made when first asked for."""
    from ebbtide._library.device import Device  # loads NumPy, which listing nodes does not need

    if node is not None:
        check_node(node)
    with _locks.setdefault(os.getpid(), threading.Lock()):
        if node not in _arenas or _arenas[node].closed:
            _arenas[node] = Device("host", numa=node)
        return _arenas[node]
