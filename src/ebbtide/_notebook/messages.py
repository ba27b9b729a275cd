"""Shows the launcher's warnings and errors in the notebook."""

import contextlib
import threading
from typing import Any

from ebbtide._base.errors import Error
from ebbtide._control.client import JobLink

_HINT = "ebbtide: in a notebook, change the budget with %ebbtide budget SIZE"


def relay_messages(kernel: Any) -> None:
    """A kernel whose launcher cannot be reached still runs, and the server's log has the lines."""
    with contextlib.suppress(Error):
        relay = _Relay(kernel, JobLink.to_own_job())
        kernel.shell.events.register("pre_run_cell", relay.begin_cell)
        kernel.shell.events.register("post_run_cell", relay.end_cell)
        threading.Thread(target=relay.listen, name="ebbtide", daemon=True).start()


class _Relay:
    """A line goes to the cell that is running, or else waits for the next."""

    def __init__(self, kernel: Any, link: JobLink) -> None:
        self._kernel = kernel
        self._link = link
        self._lock = threading.Lock()
        self._cell: dict[str, Any] | None = None
        self._waiting: list[str] = []

    def listen(self) -> None:
        with contextlib.suppress(Error):
            for line in self._link.messages():
                with self._lock:
                    self._waiting += [line, _HINT] if "budget" in line else [line]
                    self._show_waiting()

    def begin_cell(self, _: object) -> None:
        header = self._kernel.get_parent().get("header", {})
        with contextlib.suppress(Error):
            self._link.leave_note({name: str(value) for name, value in header.items()})
        with self._lock:
            self._cell = header
            self._show_waiting()

    def end_cell(self, _: object) -> None:
        with self._lock:
            self._cell = None

    def _show_waiting(self) -> None:
        if self._cell is not None and self._waiting:
            # The cell may have redirected sys.stderr, so the lines go straight to the channel.
            stream = {"name": "stderr", "text": "\n".join(self._waiting) + "\n"}
            self._kernel.session.send(self._kernel.iopub_socket, "stream", stream, self._cell)
            self._waiting.clear()
