"""Reads the machine's NUMA nodes, and checks that memory can be bound to one."""

import ctypes
import errno
import operator
import os
import platform
from dataclasses import dataclass
from pathlib import Path

from ebbtide._base.console import UsageError
from ebbtide._base.errors import Error
from ebbtide._base.procfs import PROC, read_meminfo, read_text
from ebbtide._base.sizes import KIB

ANY_NODE = -1

_NODES = Path("/sys/devices/system/node")
_MBIND = {"x86_64": 237, "aarch64": 235, "riscv64": 235, "ppc64le": 259, "s390x": 268}


@dataclass(frozen=True, kw_only=True)
class Node:
    __module__ = "ebbtide.numa"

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


def check_node(node: int) -> int:
    """Raises Error unless this process can place memory on the node.

    Returns what to bind to: the node, or -1 if it is the only one and the kernel will not bind.
    Node -1 stands for any node.
    """
    if isinstance(node, bool) or not hasattr(node, "__index__"):
        raise TypeError(f"a NUMA node must be an integer, not {type(node).__name__}")
    node = operator.index(node)
    if node == ANY_NODE:
        return ANY_NODE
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
            return ANY_NODE
        raise Error(f"cannot bind memory to NUMA node {node}: {refusal}")
    return node


def choose_numa_node(request: int | None, option: str) -> int | None:
    """The node to bind a job's pages to, if any. `option` is the flag or variable that gave it."""
    if request is None:
        return None
    try:
        node = check_node(request)
    except Error as error:
        raise UsageError(f"{option}: {error}; choose a node that works, or none") from None
    return None if node < 0 else node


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
