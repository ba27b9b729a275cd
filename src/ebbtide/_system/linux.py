"""The process-control calls that Python's standard library lacks."""

import ctypes
import os
import select
import signal
import struct
from dataclasses import dataclass

_MFD_CLOEXEC = 1
_PR_SET_PDEATHSIG = 1
_PR_SET_DUMPABLE = 4
_PR_SET_CHILD_SUBREAPER = 36
_SI_KERNEL = 0x80
_SIGSET_BYTES = 128
_SIGNALFD_SIGINFO = struct.Struct("=I4xiI112x")

_libc = ctypes.CDLL(None, use_errno=True)


def adopt_orphans() -> None:
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def die_with_parent(parent: int) -> None:
    _libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        signal.raise_signal(signal.SIGKILL)


def forbid_core_dump() -> None:
    _libc.prctl(_PR_SET_DUMPABLE, ctypes.c_ulong(0))


def create_memory_file(name: str) -> int:
    """As os.memfd_create, which a Python lacks if it was built for an old glibc, as conda's is."""
    descriptor: int = _libc.memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


@dataclass(frozen=True)
class ReceivedSignal:
    number: int
    sender: int
    from_kernel: bool


class SignalQueue:
    """Blocks every signal, and returns the pending ones one at a time.

    It reads a signalfd, because signal.sigtimedwait returns an uninitialised result when the
    process is stopped until after the timeout.
    """

    def __init__(self) -> None:
        self.former_mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        every_signal = ctypes.create_string_buffer(_SIGSET_BYTES)
        _libc.sigfillset(every_signal)
        self._descriptor: int = _libc.signalfd(-1, every_signal, os.O_CLOEXEC | os.O_NONBLOCK)
        if self._descriptor < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self._poll = select.poll()
        self._poll.register(self._descriptor, select.POLLIN)

    def wake_on(self, descriptor: int) -> None:
        """Makes `receive` time out early while the descriptor is readable."""
        self._poll.register(descriptor, select.POLLIN)

    def receive(self, timeout: float) -> ReceivedSignal | None:
        if not self._poll.poll(max(timeout, 0) * 1000):
            return None
        try:
            record = os.read(self._descriptor, _SIGNALFD_SIGINFO.size)
        except BlockingIOError:  # a stop signal and SIGCONT cancel each other
            return None
        number, code, sender = _SIGNALFD_SIGINFO.unpack(record)
        return ReceivedSignal(number, sender, from_kernel=code == _SI_KERNEL)
