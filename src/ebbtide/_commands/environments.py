"""Tells the Python environment that ebbtide is installed in from the one that the user works in."""

import os
import shlex
import shutil
import sys
from pathlib import Path

from ebbtide._base.procfs import read_text

# uv and pipx leave these in the private environment that they make for each tool.
_TOOL_RECEIPTS = ("uv-receipt.toml", "pipx_metadata.json")


def users_python() -> str | None:
    """The Python that the user probably means, as they would type it, if that is not this one."""
    is_tool = any(os.path.exists(Path(sys.prefix, name)) for name in _TOOL_RECEIPTS)
    active = os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_PREFIX")
    if active and _is_same(active, sys.prefix):
        return None
    if os.environ.get("VIRTUAL_ENV") or (is_tool and active):
        return _as_typed(f"{active}/bin/python")
    if not is_tool:
        return None
    return _as_typed(".venv/bin/python") or next(filter(_is_other, ("python", "python3")), None)


def install_command(python: str, package: str) -> str:
    """The environments that uv makes have no pip."""
    if "\nuv = " in read_text(Path(python).parent.parent / "pyvenv.cfg"):
        return f"uv pip install --python {shlex.quote(python)} {package}"
    return f"{shlex.quote(python)} -m pip install {package}"


def _as_typed(path: str) -> str | None:
    if shutil.which(path) is None:
        return None
    on_path = shutil.which("python")
    return "python" if on_path and _is_same(Path(on_path).parent, Path(path).parent) else path


def _is_other(name: str) -> bool:
    path = shutil.which(name)
    return path is not None and not _is_same(Path(path).parent, Path(sys.executable).parent)


def _is_same(first: str | Path, second: str | Path) -> bool:
    """Give it directories: the interpreters of all virtual environments link to one file."""
    return os.path.realpath(first) == os.path.realpath(second)
