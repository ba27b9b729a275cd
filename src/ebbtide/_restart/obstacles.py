"""Finds out whether running the same command line again would lose work, or do something else."""

import os
import sys
import threading
import traceback

from ebbtide._base.procfs import PROC, read_text

_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC
_AT_THE_TOP = "call it at the top of the main script"
_USE_THE_LAUNCHER = "start the program with `ebbtide run`"


def find_obstacle() -> str | None:
    """Completes the words "cannot restart" with the cause and its remedy."""
    return _session_obstacle() or _process_obstacle() or _command_obstacle()


def _session_obstacle() -> str | None:
    callers = {
        str(frame.f_globals.get("__name__")).partition(".")[0]
        for frame, _ in traceback.walk_stack(None)
    }
    if "ipykernel" in callers:
        return (
            "a notebook, whose variables would be lost; run `ebbtide kernel install --budget SIZE` "
            "in a terminal, and choose that kernel"
        )
    if "IPython" in callers:
        return "IPython, whose variables would be lost; start it with `ebbtide run ipython`"
    if hasattr(sys, "ps1"):
        return "a prompt, whose variables would be lost; start it with `ebbtide run python`"
    if "_pytest" in callers:
        return "pytest in the middle of a run; give it --ebbtide-budget SIZE"
    return None


def _process_obstacle() -> str | None:
    if _is_worker():
        return f"a process that another has forked or spawned; {_AT_THE_TOP}"
    if others := [each for each in threading.enumerate() if each is not threading.main_thread()]:
        names = ", ".join(repr(thread.name) for thread in others[:3])
        return (
            f"a program with running threads ({names}), whose work would be lost; "
            f"{_AT_THE_TOP}, before other imports, or {_USE_THE_LAUNCHER}"
        )
    if (library := sys.modules.get("multiprocessing")) and library.active_children():
        return f"a program with running workers, whose work would be lost; {_AT_THE_TOP}"
    return None


def _is_worker() -> bool:
    fields = read_text(PROC / "self/stat").rpartition(") ")[2].split()
    is_forked = bool(fields) and bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)
    library = sys.modules.get("multiprocessing")
    is_pool_worker = library is not None and library.parent_process() is not None
    return is_forked or is_pool_worker or "--multiprocessing-fork" in sys.orig_argv


def _command_obstacle() -> str | None:
    if not sys.orig_argv or not sys.executable:
        return f"a Python that is embedded in another program; {_USE_THE_LAUNCHER}"
    main = sys.modules["__main__"]
    script = getattr(main, "__file__", None)
    if script is None:  # python -c
        return None
    if getattr(main, "__spec__", None) is not None:  # a module, a directory or an archive
        has_moved = "-m" in sys.orig_argv and not sys.flags.safe_path and not _cwd_is_on_path()
    elif not os.path.isfile(script) or script == "<stdin>":
        return f"a script that came through stdin or a pipe; save it, or {_USE_THE_LAUNCHER}"
    else:
        has_moved = os.path.realpath(script) not in map(os.path.realpath, sys.orig_argv[1:])
    if has_moved:
        return f"a program that has changed its directory; {_AT_THE_TOP}, before os.chdir()"
    return None


def _cwd_is_on_path() -> bool:
    """`python -m` puts the directory that it started in there."""
    return os.getcwd() in sys.path
