"""The machine's NUMA nodes, and one shared arena on each."""

import ctypes
import errno
import operator
import os
import platform
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ebbtide._errors import Error
from ebbtide._procfs import PROC, read_meminfo, read_text
from ebbtide._sizes import KIB

if TYPE_CHECKING:
    from ebbtide._manager import Device

__all__ = ["Node", "arena", "check_node", "nodes"]

_NODES = Path("/sys/devices/system/node")
_MBIND = {"x86_64": 237, "aarch64": 235, "riscv64": 235, "ppc64le": 259, "s390x": 268}

_arenas: dict[int | None, "Device"] = {}
_locks: dict[int, threading.Lock] = {}  # by process, since a fork may inherit a held one


@dataclass(frozen=True, kw_only=True)
class Node:
    id: int
    cpus: tuple[int, ...]
    total_bytes: int
    free_bytes: int


def nodes() -> list[Node]:
    """The nodes that are online. A kernel without NUMA has node 0, which is the whole machine."""
    if online := _parse_list(read_text(_NODES / "online")):
        return [_read_node(number) for number in online]
    memory = read_meminfo()
    whole = Node(
        id=0,
        cpus=tuple(range(os.cpu_count() or 1)),
        total_bytes=memory.total,
        free_bytes=memory.free,
    )
    return [whole]


def arena(node: int | None = None) -> "Device":
    """The process's one host device on that node, or unbound; made when first asked for."""
    from ebbtide._manager import Device

    if node is not None:
        check_node(node)
    with _locks.setdefault(os.getpid(), threading.Lock()):
        if node not in _arenas or _arenas[node].closed:
            _arenas[node] = Device("host", numa=node)
        return _arenas[node]


def check_node(node: int) -> int:
    """Raises Error unless this process can place memory on the node.

    Returns what to bind to: the node, or -1 if it is the only one and the kernel will not bind.
    """
    if isinstance(node, bool) or not hasattr(node, "__index__"):
        raise TypeError(f"a NUMA node must be an integer, not {type(node).__name__}")
    node = operator.index(node)
    known = {each.id: each for each in nodes()}
    if node not in known:
        listed = ", ".join(map(str, known))
        raise Error(
            f"there is no NUMA node {node}; this machine has node{'s' * (len(known) > 1)} {listed}"
        )
    if known[node].total_bytes == 0:
        raise Error(f"NUMA node {node} has no memory")
    if node not in (allowed := _allowed_nodes() or known):
        listed = ", ".join(map(str, allowed))
        raise Error(f"this process may not use NUMA node {node}; its cpuset allows {listed}")
    if refusal := _why_binding_fails():
        if len(known) == 1:
            return -1
        raise Error(f"cannot bind memory to NUMA node {node}: {refusal}")
    return node


def _read_node(number: int) -> Node:
    directory = _NODES / f"node{number}"
    rows = (line.split() for line in read_text(directory / "meminfo").splitlines())
    memory = {row[2]: int(row[3]) * KIB for row in rows if len(row) > 3}
    return Node(
        id=number,
        cpus=_parse_list(read_text(directory / "cpulist")),
        total_bytes=memory.get("MemTotal:", 0),
        free_bytes=memory.get("MemFree:", 0),
    )


def _parse_list(text: str) -> tuple[int, ...]:
    """The numbers of a kernel list like "0-3,8"."""
    spans = (part.split("-") for part in text.strip().split(",") if part)
    return tuple(number for span in spans for number in range(int(span[0]), int(span[-1]) + 1))


def _allowed_nodes() -> tuple[int, ...]:
    _, _, rest = read_text(PROC / "self/status").partition("\nMems_allowed_list:")
    return _parse_list(rest.partition("\n")[0])


def _why_binding_fails() -> str | None:
    number = _MBIND.get(platform.machine())
    libc = ctypes.CDLL(None, use_errno=True)
    # The default policy for no bytes changes nothing.
    if number is None or libc.syscall(*map(ctypes.c_long, (number, 0, 0, 0, 0, 0, 0))) == 0:
        return None
    if ctypes.get_errno() == errno.EPERM:
        return "mbind is not permitted here; in Docker, add --cap-add SYS_NICE"
    return f"mbind failed ({os.strerror(ctypes.get_errno())})"
