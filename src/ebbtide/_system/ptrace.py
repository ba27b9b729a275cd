"""The few requests of ptrace(2) that the launcher makes.

All but `seize` and `interrupt` need a stopped thread, and raise ProcessLookupError for one that is
running or gone.
"""

import ctypes
import os
import signal

_DETACH = 17
_SYSCALL = 24
_GETSIGINFO = 0x4202
_SEIZE = 0x4206
_INTERRUPT = 0x4207
_GETSIGMASK = 0x420A
_MARK_SYSTEM_CALLS = 1  # PTRACE_O_TRACESYSGOOD
_SYSTEM_CALL_STOP = signal.SIGTRAP | 0x80
_EVENT_STOP = 128

_ptrace = ctypes.CDLL(None, use_errno=True).ptrace
_ptrace.argtypes = [ctypes.c_long, ctypes.c_int, ctypes.c_size_t, ctypes.c_size_t]
_ptrace.restype = ctypes.c_long


def seize(thread: int) -> None:
    _request(_SEIZE, thread, data=_MARK_SYSTEM_CALLS)


def interrupt(thread: int) -> None:
    _request(_INTERRUPT, thread)


def blocked_signals(thread: int) -> int:
    mask = ctypes.c_uint64()
    _request(_GETSIGMASK, thread, ctypes.sizeof(mask), ctypes.addressof(mask))
    return mask.value


def run_to_system_call(thread: int) -> None:
    """Runs the thread until it next enters or leaves the kernel."""
    _request(_SYSCALL, thread, data=_signal_held_back(thread))


def detach(thread: int) -> None:
    _request(_DETACH, thread, data=_signal_held_back(thread))


def _signal_held_back(thread: int) -> int:
    """Returns the signal that the thread was about to take and must still get, or 0."""
    information = (ctypes.c_int * 32)()
    _request(_GETSIGINFO, thread, data=ctypes.addressof(information))
    number, _, code = information[:3]
    is_tracers_stop = code >> 8 == _EVENT_STOP or (
        number == signal.SIGTRAP and code == _SYSTEM_CALL_STOP
    )
    return 0 if is_tracers_stop else int(number)


def _request(request: int, thread: int, address: int = 0, data: int = 0) -> None:
    if _ptrace(request, thread, address, data) == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
