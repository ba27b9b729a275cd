"""The machine's NUMA nodes, and one shared arena on each."""

import os
import threading
from typing import TYPE_CHECKING

from ebbtide._system.numa_nodes import ANY_NODE as _ANY_NODE
from ebbtide._system.numa_nodes import Node, check_node, nodes

if TYPE_CHECKING:
    from ebbtide._library.device import Device

__all__ = ["Node", "arena", "check_node", "nodes"]

_arenas: dict[int, "Device"] = {}
_locks: dict[int, threading.Lock] = {}  # by process id, since a fork may inherit a held lock


def arena(node: int | None = None) -> "Device":
    """The process's one host device on that node, or unbound for None or -1; made on demand."""
    from ebbtide._library.device import Device  # loads NumPy, which listing nodes does not need

    node = _ANY_NODE if node is None else node
    check_node(node)
    with _locks.setdefault(os.getpid(), threading.Lock()):
        if node not in _arenas or _arenas[node].closed:
            _arenas[node] = Device("host", numa=node)
        return _arenas[node]
