"""Asks a launcher for its job's figures, or for another budget."""

import contextlib
import os
import time
from collections.abc import Iterator
from typing import Self

from ebbtide._base.errors import Error
from ebbtide._base.sizes import MIB, format_size
from ebbtide._control import protocol
from ebbtide._control.protocol import Packet

_POLL_SECONDS = 0.02
# Polls are counted instead of seconds, so that time spent suspended does not count.
_MAX_POLLS_WITHOUT_PROGRESS = 1000


class JobLink:
    """A connection to one launcher. Without a timeout, a call waits while that is suspended."""

    def __init__(self, reference: str, timeout: float | None = None) -> None:
        self.launcher = protocol.launcher_of(reference)
        with self._translating_errors(), contextlib.ExitStack() as on_failure:
            self._socket = on_failure.enter_context(protocol.new_socket())
            self._socket.settimeout(timeout)
            self._socket.connect(protocol.address_of(reference))
            if protocol.peer_of(self._socket).uid != os.geteuid():
                raise PermissionError("another user answers in its place")
            on_failure.pop_all()

    @classmethod
    def to_own_job(cls) -> Self:
        if (reference := protocol.own_reference()) is None:
            raise Error(
                "this process is not in a job; start it with `ebbtide run`, or call "
                "ebbtide.ensure() at the top of its script. For a notebook, choose a kernel from "
                "`ebbtide kernel install`"
            )
        return cls(reference)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()

    def figures(self) -> Packet:
        """The fields of the stats file, and the command."""
        return self._ask({"verb": "figures"})

    def set_budget(self, request: str) -> Packet:
        """Returns the figures once the job is within its new budget. A refusal is a ValueError."""
        figures = self._ask({"verb": "set_budget", "size": request})
        lowest, idle_polls = figures["job_bytes"], 0
        while (held := figures["job_bytes"]) > figures["budget_bytes"]:
            lowest, idle_polls = (held, 0) if held < lowest - MIB else (lowest, idle_polls + 1)
            if idle_polls > _MAX_POLLS_WITHOUT_PROGRESS:
                raise Error(
                    f"the budget is now {format_size(figures['budget_bytes'])}, but the job has "
                    f"stopped shrinking at {format_size(held)}, of which "
                    f"{format_size(figures['unpageable_bytes'])} cannot be paged; raise the budget"
                )
            time.sleep(_POLL_SECONDS)
            figures = self.figures()
        return figures

    def start_measuring(self) -> None:
        self._ask({"verb": "start_measuring"})

    def peak_growth(self) -> int:
        """How far the job's allocated bytes have risen, at most, since `start_measuring`."""
        return int(self._ask({"verb": "peak_growth"})["bytes"])

    def messages(self) -> Iterator[str]:
        """Yields the launcher's warnings and errors, past and future. Ask nothing else after it."""
        with self._translating_errors():
            protocol.send(self._socket, {"verb": "listen"})
            while True:
                yield protocol.receive(self._socket)["line"]

    def leave_note(self, note: object) -> None:
        """The launcher keeps the latest for the job's farewell. It does not answer."""
        with self._translating_errors():
            protocol.send(self._socket, {"verb": "note", "note": note})

    def _ask(self, request: Packet) -> Packet:
        with self._translating_errors():
            protocol.send(self._socket, request)
            answer = protocol.receive(self._socket)
        if "refusal" in answer:
            raise ValueError(answer["refusal"])
        return answer

    @contextlib.contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise Error(
                f"job {self.launcher} does not answer ({error.strerror or error}): it has ended, "
                "is suspended, or belongs to another user or container"
            ) from None


def size_request(size: object, name: str) -> str:
    """A size from Python, as the command line would spell it."""
    if isinstance(size, bool) or not (isinstance(size, str) or hasattr(size, "__index__")):
        raise TypeError(f"{name} must be a size like '4G', or a whole number of bytes: {size!r}")
    return str(size)
