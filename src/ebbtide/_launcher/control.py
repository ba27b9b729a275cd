"""Answers what the job's processes, and its user's other commands, ask of the launcher."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from ebbtide._base.console import UsageError
from ebbtide._control.protocol import Packet
from ebbtide._launcher.control_socket import Client, ControlSocket
from ebbtide._launcher.job import Job
from ebbtide._launcher.kept_console import KeptConsole
from ebbtide._launcher.monitor import Monitor
from ebbtide._launcher.moving_budget import MovingBudget

# A `-c` program can be longer than a packet.
_MAX_COMMAND_LETTERS = 2000


@dataclass
class _Measurement:
    start_bytes: int
    peak_bytes: int


class Control:
    def __init__(
        self,
        socket: ControlSocket,
        *,
        job: Job,
        monitor: Monitor,
        budget: MovingBudget,
        console: KeptConsole,
        command: Sequence[str],
    ) -> None:
        self._socket = socket
        self._job = job
        self._monitor = monitor
        self._budget = budget
        self._console = console
        self._command = shlex.join(command)[:_MAX_COMMAND_LETTERS]
        self._lines_sent: dict[Client, int] = {}
        self._measurements: dict[Client, _Measurement] = {}
        self.note: object = None

    def serve(self) -> None:
        """Does all that is due, without waiting."""
        self._budget.follow_limit()
        self._forget_closed_clients()
        for client, request in self._socket.requests():
            if (answer := self._answer(client, request)) is not None:
                self._socket.send(client, answer)
        for client, sent in self._lines_sent.items():
            for line in self._console.lines[sent:]:
                self._socket.send(client, {"line": line})
                self._lines_sent[client] += 1

    def read_last_notes(self) -> None:
        """Call it once the job has ended."""
        while notes := [each for _, each in self._socket.requests() if "note" in each]:
            self.note = notes[-1]["note"]

    def _answer(self, client: Client, request: Packet) -> Packet | None:
        match request:
            case {"verb": "figures"}:
                return self._figures()
            case {"verb": "set_budget", "size": str(size)}:
                try:
                    self._budget.set(size)
                except UsageError as error:
                    return {"refusal": str(error)}
                return self._figures()
            case {"verb": "start_measuring"}:
                self._update_peaks()
                live_bytes = self._job.stats().live_bytes
                self._measurements[client] = _Measurement(live_bytes, live_bytes)
                return {}
            case {"verb": "peak_growth"} if client in self._measurements:
                self._update_peaks()
                measurement = self._measurements[client]
                return {"bytes": measurement.peak_bytes - measurement.start_bytes}
            case {"verb": "listen"}:
                self._lines_sent[client] = 0
                return None
            case {"verb": "note", "note": note}:
                self.note = note
                return None
        return {"refusal": "the job's version of ebbtide does not know this request"}

    def _figures(self) -> Packet:
        self._monitor.observe()
        return {"command": self._command, **self._monitor.snapshot()}

    def _update_peaks(self) -> None:
        peak_bytes = self._job.take_peak_live_bytes()
        for measurement in self._measurements.values():
            measurement.peak_bytes = max(measurement.peak_bytes, peak_bytes)

    def _forget_closed_clients(self) -> None:
        for table in (self._lines_sent, self._measurements):
            for client in [client for client in table if client.fileno() < 0]:
                del table[client]
