"""Runs ipykernel with ebbtide's additions, and ends it when the Jupyter server ends.

`bootstrap.py` can load it under another Python. So neither it nor what it imports may use a native
module, or import any more of ebbtide later.
"""

import os
import runpy
import sys
import threading
import time

from ipykernel.kernelapp import IPKernelApp

from ebbtide._base.procfs import PROC, read_counter
from ebbtide._notebook import farewell
from ebbtide._notebook.magic import load_ipython_extension
from ebbtide._notebook.messages import relay_messages
from ebbtide._notebook.names import FAREWELL_FLAG


class KernelApp(IPKernelApp):
    def init_extensions(self) -> None:
        load_ipython_extension(self.shell)
        relay_messages(self.kernel)
        super().init_extensions()  # type: ignore[no-untyped-call]


def _launchers_parent() -> int | None:
    return read_counter(PROC / str(os.getppid()) / "status", "PPid")


def _end_with(server: int) -> None:
    while _launchers_parent() in (server, None):
        time.sleep(1)
    os._exit(1)


def main() -> None:
    if sys.argv[-1] == FAREWELL_FLAG:
        farewell.publish(sys.argv[1:-1])
        return
    server = _launchers_parent()
    if server is not None and str(server) == os.environ.get("JPY_PARENT_PID"):
        threading.Thread(target=_end_with, args=(server,), daemon=True).start()
    KernelApp.instance()  # ipykernel takes the instance that exists
    runpy.run_module("ipykernel_launcher", run_name="__main__", alter_sys=True)
