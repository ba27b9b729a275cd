"""A console that remembers its warnings and errors, for a user who cannot see stderr."""

from dataclasses import dataclass, field

from ebbtide._base.console import Console, printable
from ebbtide._core import STOPPED_PREFIX


@dataclass(frozen=True)
class KeptConsole(Console):
    """Each message is said once in a job, so the lists stay short."""

    lines: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)  # the lines that are not warnings

    def warning(self, message: str) -> None:
        super().warning(message)
        self.lines.append(f"ebbtide: warning: {printable(message)}")

    def error(self, message: str) -> None:
        super().error(message)
        self._keep_failure(f"ebbtide: error: {printable(message)}")

    def stopped(self, reason: str) -> None:
        super().stopped(reason)
        self._keep_failure(f"{STOPPED_PREFIX}{printable(reason)}")

    def _keep_failure(self, line: str) -> None:
        self.lines.append(line)
        self.failures.append(line)
