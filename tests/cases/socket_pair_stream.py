"""An array sent over a socket pair arrives whole, by plain and by scatter-gather calls."""

import hashlib
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np

source = np.arange(290 * 2**17 + 77, dtype=np.uint64)
source *= np.uint64(0x9E3779B97F4A7C15)
target = np.empty_like(source)


def drain(array, call):
    """Repeat a call that may move only part of the buffer."""
    view = memoryview(array).cast("B")
    while view:
        moved = call(view)
        assert moved > 0, "the peer closed early"
        view = view[moved:]


def send(sock):
    with sock:
        sock.sendall(source)
        drain(source[5:], lambda view: sock.sendmsg([view[:13], view[13:]]))


left, right = socket.socketpair()
with ThreadPoolExecutor(1) as pool, right:
    sender = pool.submit(send, left)
    drain(target, lambda view: right.recv_into(view, 0, socket.MSG_WAITALL))
    assert np.array_equal(target, source)
    drain(target[:-5], lambda view: right.recvmsg_into([view[:4097], view[4097:]])[0])
    assert np.array_equal(target[:-5], source[5:])
    assert right.recv(1) == b""
    sender.result()

print("digest", hashlib.sha256(target).hexdigest())
