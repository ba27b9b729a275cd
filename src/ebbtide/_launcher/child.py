"""Runs the program so that signals and exit statuses pass as if no launcher were in between."""

import contextlib
import errno
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

from ebbtide._launcher.signal_probe import GroupSignalProbe
from ebbtide._system import linux
from ebbtide._system.linux import ReceivedSignal, SignalQueue

_STOP_SIGNALS = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
_TERMINAL_SIGNALS = {signal.SIGINT, signal.SIGQUIT, signal.SIGWINCH, *_STOP_SIGNALS}


class Child:
    """Shares the launcher's process group, so that terminals and pipelines work as usual.

    Raises OSError if the command cannot be executed.
    """

    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        linux.adopt_orphans()
        self._launcher = os.getpid()
        # While SIGCHLD is ignored, the kernel discards exit statuses.
        self._sigchld_ignored = signal.signal(signal.SIGCHLD, signal.SIG_DFL) == signal.SIG_IGN
        self._signals = SignalQueue()
        self._stop_request: int | None = None
        self._stopped = False
        try:
            self._process = self._spawn(command, environment)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            # A shell takes an executable file without a #! line for a shell script.
            script = shutil.which(command[0]) or command[0]
            self._process = self._spawn(["/bin/sh", script, *command[1:]], environment)
        self._probe = GroupSignalProbe()

    def close(self) -> None:
        self._probe.close()

    @property
    def status(self) -> int | None:
        """The exit status, minus the signal that ended the program, or None while it runs."""
        return self._process.returncode

    def wake_on(self, descriptor: int) -> None:
        """Makes `relay_signals` return early while the descriptor is readable."""
        self._signals.wake_on(descriptor)

    def relay_signals(
        self, seconds: float, before_suspending: Callable[[], None] = lambda: None
    ) -> None:
        """Relays signals and reaps orphans for `seconds`, or until the program ends."""
        deadline = time.monotonic() + seconds
        while self.status is None and (remaining := deadline - time.monotonic()) > 0:
            received = self._signals.receive(remaining)
            if received is None:
                # A signal sent to the probe alone must not mask a later one.
                self._probe.take_seen()
                return
            if received.number != signal.SIGCHLD:
                self._relay(received)
            self.reap()
            self._follow_stop(before_suspending)

    def kill(self) -> None:
        if self.status is None:
            os.kill(self._process.pid, signal.SIGKILL)

    def reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while True:
                pid, status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
                if pid == 0:
                    return
                if pid == self._process.pid:
                    self._stopped = os.WIFSTOPPED(status)
                    if os.WIFEXITED(status) or os.WIFSIGNALED(status):
                        self._process.returncode = os.waitstatus_to_exitcode(status)

    def _spawn(
        self, command: Sequence[str], environment: Mapping[str, str]
    ) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            command, env=environment, close_fds=False, preexec_fn=self._before_exec
        )

    def _before_exec(self) -> None:
        linux.die_with_parent(self._launcher)
        if self._sigchld_ignored:
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._signals.former_mask)

    def _relay(self, received: ReceivedSignal) -> None:
        if received.number in _STOP_SIGNALS:
            self._stop_request = received.number
        elif received.number == signal.SIGCONT:
            self._stop_request = None
        if not self._is_duplicate(received):
            with contextlib.suppress(PermissionError):  # a set-uid program
                os.kill(self._process.pid, received.number)

    def _is_duplicate(self, received: ReceivedSignal) -> bool:
        """Whether the program has this signal already, or was never meant to have it."""
        sent_to_group = received.number in self._probe.take_seen()
        if received.sender in (self._launcher, self._process.pid):
            return True  # our own SIGPIPE, or the program addressing its parent
        # A terminal signals the whole group, which is known without the probe.
        from_terminal = received.from_kernel and received.number in _TERMINAL_SIGNALS
        return (sent_to_group or from_terminal) and os.getpgid(self._process.pid) == os.getpgrp()

    def _follow_stop(self, before_suspending: Callable[[], None]) -> None:
        """Stops the launcher once the program has stopped on Ctrl-Z, so that the shell prompts.

        A stop aimed at the program alone is not followed, since nobody would continue the launcher.
        """
        if self._stopped and self._stop_request is not None:
            number, self._stop_request = self._stop_request, None
            before_suspending()
            if signal.SIGCONT not in signal.sigpending():
                _take_default_action(number)


def replace_launcher(command: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    """Raises OSError if the command cannot be executed."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these at start-up
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(command[0], list(command), environment)


def exit_like(status: int) -> NoReturn:
    """Ends the launcher with the exit status or the signal that `Child.status` reports."""
    if status >= 0:
        sys.exit(status)
    linux.forbid_core_dump()  # our core file would overwrite the program's
    _take_default_action(-status)
    sys.exit(128 - status)  # PID 1 is immune to its own signals


def _take_default_action(number: int) -> None:
    with contextlib.suppress(OSError):  # SIGKILL has no other action
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
    mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
