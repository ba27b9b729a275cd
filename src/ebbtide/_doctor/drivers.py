"""Tries each accelerator's driver, in a process of its own: a broken one can crash or hang."""

import ctypes
import subprocess
import sys
import warnings
from collections.abc import Iterator

from ebbtide._base.errors import Error
from ebbtide._doctor.finding import Finding

_LIBRARIES = {"cuda:0": "libcuda.so.1", "ascend:0": "libascendcl.so", "gmem": "libgmem.so"}
_TIMEOUT_SECONDS = 60
_ABSENT = 3
_REMEDY = "check the driver, and that a container is given the device; `run` does not need it"


def check_drivers() -> Iterator[Finding]:
    findings = [finding for device in _LIBRARIES if (finding := _check(device)) is not None]
    yield from findings or [Finding.ok("drivers", f"none of {', '.join(_LIBRARIES.values())}")]


def _check(device: str) -> Finding | None:
    try:
        probe = subprocess.run(
            [sys.executable, "-P", "-m", __name__, device],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return Finding.warning("drivers", f"{device} is silent for {_TIMEOUT_SECONDS} s", _REMEDY)
    if probe.returncode == _ABSENT:
        return None
    if probe.returncode == 0:
        return Finding.ok("drivers", f"{device} opens through {_LIBRARIES[device]}")
    said = probe.stderr.strip().rpartition("\n")[2] or f"{device} crashes its process"
    return Finding.warning("drivers", said, _REMEDY)


def _probe(device: str) -> None:
    library = _LIBRARIES[device]
    try:
        ctypes.CDLL(library)
    except OSError as error:
        is_absent = str(error).startswith(f"{library}: cannot open shared object")
        sys.exit(_ABSENT if is_absent else f"{library} does not load: {error}")
    from ebbtide._library.device import Device  # loads NumPy, so only once there is a driver

    warnings.simplefilter("error", RuntimeWarning)  # a fallback to host memory is a failure here
    try:
        with (
            Device(device, budget="32MiB") as opened,
            opened.pin(write=[opened.allocate(1)]),
        ):
            pass
    except (Error, RuntimeWarning) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    _probe(sys.argv[1])
