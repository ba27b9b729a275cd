"""Tells a notebook why its kernel has died.

A kernel that is stopped or killed cannot say so itself. So its launcher runs this, which takes the
kernel's place on the output channel for a moment. Front ends reconnect to that by themselves.
"""

import json
import sys

import zmq
from ipykernel.kernelapp import IPKernelApp

_FIRST_CLIENT_MILLISECONDS = 5000
_NEXT_CLIENT_MILLISECONDS = 500


def publish(kernel_arguments: list[str]) -> None:
    """stdin has the launcher's lines, and as its note the header of the last cell that began."""
    words = json.load(sys.stdin)
    app = IPKernelApp.instance()
    app.parse_command_line(kernel_arguments)
    app.load_connection_file()
    with zmq.Context() as context, context.socket(zmq.XPUB) as channel:
        channel.linger = _FIRST_CLIENT_MILLISECONDS
        channel.xpub_verbose = 1
        if secret := getattr(app, "curve_secretkey", None):
            channel.curve_secretkey, channel.curve_server = secret, 1
        separator = ":" if app.transport == "tcp" else "-"
        channel.bind(f"{app.transport}://{app.ip}{separator}{app.iopub_port}")
        timeout = _FIRST_CLIENT_MILLISECONDS
        while channel.poll(timeout):
            channel.recv()
            timeout = _NEXT_CLIENT_MILLISECONDS
        error = {"ename": "KernelDied", "evalue": words["lines"][-1], "traceback": words["lines"]}
        app.session.send(channel, "error", error, parent=words["note"])
