"""Runs ipykernel, and ends it when the Jupyter server, which is the launcher's parent, ends.

Installed kernel specs name this module, so it cannot move.
"""

import os
import runpy
import threading
import time

from ebbtide._base.procfs import PROC, read_counter


def _launchers_parent() -> int | None:
    return read_counter(PROC / str(os.getppid()) / "status", "PPid")


def _end_with(server: int) -> None:
    while _launchers_parent() in (server, None):
        time.sleep(1)
    os._exit(1)


def main() -> None:
    server = _launchers_parent()
    if server is not None and str(server) == os.environ.get("JPY_PARENT_PID"):
        threading.Thread(target=_end_with, args=(server,), daemon=True).start()
    runpy.run_module("ipykernel_launcher", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
