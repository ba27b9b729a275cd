"""Runs inside the virtual machine: takes a script a line from a serial port, and answers each."""

import json
import os
import subprocess
import tempfile
import tty

port = os.open("/dev/ttyS1", os.O_RDWR | os.O_NOCTTY)
tty.setraw(port)
with open(port, closefd=False) as requests, open(port, "w") as answers:
    print(json.dumps("ready"), file=answers, flush=True)
    for line in requests:
        script, seconds = json.loads(line)
        # Files, since a pipe would stay open in the daemons that a script leaves behind.
        with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
            command = ["timeout", "--kill-after=10", str(seconds), "bash", "-ec", script]
            done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr)
            # Whether bash outlives its last command varies, so a signal is given as bash would.
            answer = [done.returncode if done.returncode >= 0 else 128 - done.returncode]
            for stream in (stdout, stderr):
                stream.seek(0)
                answer.append(stream.read().decode(errors="replace"))
        print(json.dumps(answer), file=answers, flush=True)
