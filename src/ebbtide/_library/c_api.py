"""Finds the header and the shared library of the C interface."""

from pathlib import Path

import ebbtide
from ebbtide._base.errors import Error


def c_api_dir() -> Path:
    """The directory that holds `ebbtide.h` and `libebbtide_device.so`."""
    # An editable install spreads the package over two directories.
    for directory in ebbtide.__path__:
        if Path(directory, "c_api", "ebbtide.h").is_file():
            return Path(directory, "c_api").absolute()
    raise Error(
        f"ebbtide.h is missing from {', '.join(ebbtide.__path__)}; install ebbtide again with pip"
    )
