"""The launcher's end of the control socket. No client can make a call here wait."""

import contextlib
import os
import resource
import select
import socket
from collections.abc import Iterator

from ebbtide._control import protocol
from ebbtide._control.protocol import Packet

_MAX_CLIENTS = 1024
# Clients must leave the launcher enough descriptors to measure the job.
_OWN_DESCRIPTORS = 64

Client = socket.socket


class ControlSocket:
    """Where sockets are forbidden it has no clients, and the job runs all the same."""

    def __init__(self, reference: str) -> None:
        self._ready = select.epoll()
        self._clients: dict[int, Client] = {}
        spare = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _OWN_DESCRIPTORS
        self._max_clients = min(_MAX_CLIENTS, spare)
        self._listener: socket.socket | None = None
        with contextlib.suppress(OSError):
            self._listener = listener = protocol.new_socket()
            listener.setblocking(False)
            listener.bind(protocol.address_of(reference))
            listener.listen(_MAX_CLIENTS)
            self._ready.register(listener, select.EPOLLIN)

    def fileno(self) -> int:
        """It is readable while `requests` has work."""
        return self._ready.fileno()

    def close(self) -> None:
        self._stop_listening()
        for client in list(self._clients.values()):
            self.drop(client)
        self._ready.close()

    def requests(self) -> Iterator[tuple[Client, Packet]]:
        """Yields at most one from each client."""
        for descriptor, events in self._ready.poll(0):
            if (client := self._clients.get(descriptor)) is None:
                continue
            try:
                request = protocol.receive(client)
            except BlockingIOError:
                continue
            except OSError:
                self.drop(client)
                continue
            # A client that has given up waiting must not have its change made later.
            if not events & select.EPOLLHUP or request.get("verb") == "note":
                yield client, request
        self._accept()

    def send(self, client: Client, packet: Packet) -> None:
        try:
            protocol.send(client, packet)
        except OSError:
            self.drop(client)

    def drop(self, client: Client) -> None:
        if self._clients.pop(client.fileno(), None) is not None:
            self._ready.unregister(client)
            client.close()

    def _accept(self) -> None:
        if self._listener is None:
            return
        try:
            client, _ = self._listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError:  # out of descriptors, so the listener would stay readable for ever
            self._stop_listening()
            return
        peer = protocol.peer_of(client)
        # Containers that share a network can have the same user numbers, but see no PIDs.
        is_stranger = peer.uid != os.geteuid() or peer.pid == 0
        if is_stranger or len(self._clients) >= self._max_clients:
            client.close()
            return
        client.setblocking(False)
        self._clients[client.fileno()] = client
        self._ready.register(client, select.EPOLLIN)

    def _stop_listening(self) -> None:
        if self._listener is not None:
            self._listener.close()
            self._listener = None
