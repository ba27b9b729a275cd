"""Where a launcher listens, and the form of what is said there.

Each launcher has an abstract Unix socket, which leaves nothing behind after a kill. Such a socket
has no permissions, so each side asks the kernel who the other is. A packet is one JSON object.
"""

import json
import os
import re
import socket
import struct
from typing import Any, NamedTuple

from ebbtide._base.procfs import PROC, read_text

MAX_PACKET_BYTES = 1 << 16

# The variable and the form of its value are defined in native/ledger/protocol.hpp.
_JOB_VARIABLE = "EBBTIDE_JOB"
_REFERENCE = r"\d+:\d+:/proc/(?P<launcher>\d+)/fd/\d+"
_CREDENTIALS = struct.Struct("iII")

Packet = dict[str, Any]


class Peer(NamedTuple):
    pid: int  # 0 if it is outside our PID namespace
    uid: int
    gid: int


def own_reference() -> str | None:
    """Names the job that this process was started in, even if it has cleared `os.environ`."""
    prefix = f"{_JOB_VARIABLE}="
    at_start = read_text(PROC / "self/environ").split("\0")
    values = [entry.removeprefix(prefix) for entry in at_start if entry.startswith(prefix)]
    values.insert(0, os.environ.get(_JOB_VARIABLE, ""))
    return next((value for value in values if re.fullmatch(_REFERENCE, value)), None)


def listening_references() -> list[str]:
    """Names this user's jobs in our network namespace."""
    pattern = rf" @{_name_of(f'({_REFERENCE})')}$"
    names = re.finditer(pattern, read_text(PROC / "self/net/unix"), re.MULTILINE)
    return sorted({name[1] for name in names}, key=launcher_of)


def launcher_of(reference: str) -> int:
    return int(reference.split("/")[2])


def address_of(reference: str) -> str:
    return f"\0{_name_of(reference)}"


def _name_of(reference: str) -> str:
    return f"ebbtide-{os.geteuid()}-{reference}"


def new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def peer_of(link: socket.socket) -> Peer:
    credentials = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return Peer(*_CREDENTIALS.unpack(credentials))


def send(link: socket.socket, packet: Packet) -> None:
    link.send(json.dumps(packet).encode(), socket.MSG_NOSIGNAL)


def receive(link: socket.socket) -> Packet:
    """Raises ConnectionError once the other side has left, or if it sends anything else."""
    try:
        packet = json.loads(link.recv(MAX_PACKET_BYTES))
    except (RecursionError, ValueError):
        packet = None
    if not isinstance(packet, dict):
        raise ConnectionError("the connection was closed")
    return packet
