"""`ebbtide export`."""

from pathlib import Path
from typing import Annotated

import typer

from ebbtide._commands.options import TraceFile, refusing_bad_usage
from ebbtide._commands.outputs import check_output, write_output

# This is the newest protocol that PyTorch's viewer, which has its own unpickler, can read.
_PICKLE_PROTOCOL = 4


def export(
    trace: TraceFile,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The snapshot to write.")
    ],
) -> None:
    """Write a trace as a memory snapshot, which PyTorch's viewer opens."""
    import pickle

    from ebbtide._replay.files import open_recording
    from ebbtide._replay.snapshot_writer import snapshot_of

    with refusing_bad_usage():
        check_output(output, trace)
        write_output(output, pickle.dumps(snapshot_of(open_recording(trace)), _PICKLE_PROTOCOL))
