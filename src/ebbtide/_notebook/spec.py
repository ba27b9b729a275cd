"""Tells Jupyter about the kernel."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ebbtide._base.console import UsageError
from ebbtide._notebook import draft_spec
from ebbtide._notebook.names import KERNEL_MODULE

_NAME = re.compile(r"[a-z0-9][a-z0-9._-]*", re.ASCII | re.IGNORECASE)


class MissingIpykernel(Exception):
    """The kernel's Python cannot import it."""


def find_python(request: str) -> str:
    """Takes an interpreter's name or path, or an environment's directory."""
    path = os.path.expanduser(request)
    found = shutil.which(os.path.join(path, "bin/python")) or shutil.which(path)
    if found is None:
        raise UsageError(
            f"--python: there is no Python at {request}; "
            "give an interpreter or an environment, like .venv"
        )
    # Following a virtual environment's link would lead out of it.
    return os.path.abspath(found)


def install_kernel(
    name: str, title: str, flags: Sequence[str], prefix: Path | None, python: str
) -> Path:
    """`flags` are for `ebbtide run`. Returns the kernel's folder."""
    if not _NAME.fullmatch(name):
        raise UsageError(f"--name: {name!r} will not do for Jupyter; use letters, digits and . _ -")
    with tempfile.TemporaryDirectory() as scratch:
        draft = Path(scratch, "kernel")
        users_kernels = _write_draft(python, draft)
        spec = json.loads((draft / "kernel.json").read_bytes())
        spec |= {"argv": _command(flags, python), "display_name": title}
        (draft / "kernel.json").write_text(json.dumps(spec, indent=1))
        kernels = prefix.absolute() / "share/jupyter/kernels" if prefix else users_kernels
        folder = kernels / name.lower()
        try:
            _require_ours_or_absent(folder)
            shutil.copytree(draft, folder, copy_function=_replace_file, dirs_exist_ok=True)
        except OSError as error:
            raise UsageError(
                f"cannot install in {kernels}: {error.strerror or error}; "
                "choose another place with --prefix"
            ) from None
    return folder


def _command(flags: Sequence[str], python: str) -> list[str]:
    # The launcher is quiet, since its stderr is the Jupyter server's terminal.
    launcher = [sys.executable, "-P", "-m", "ebbtide", "run", "--quiet", *flags, "--"]
    if python == sys.executable:
        # The debugger cannot stop in frozen modules.
        kernel = [python, "-Xfrozen_modules=off", "-m", KERNEL_MODULE]
    else:
        kernel = [sys.executable, "-P", "-m", KERNEL_MODULE, "--python", python]
    return [*launcher, *kernel, "-f", "{connection_file}"]


def _write_draft(python: str, draft: Path) -> Path:
    """Returns the directory of the user's own kernels."""
    try:
        done = subprocess.run(
            [python, draft_spec.__file__, draft],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=os.environ | {"PYTHONSAFEPATH": "1"},
        )
    except OSError as error:
        raise UsageError(f"--python: cannot run {python}: {error.strerror}") from None
    if done.returncode == draft_spec.EXIT_NO_IPYKERNEL:
        raise MissingIpykernel
    if done.returncode != 0 or not draft.exists():
        oldest = ".".join(map(str, draft_spec.OLDEST_PYTHON))
        said = "".join(f" ({line})" for line in os.fsdecode(done.stderr).splitlines()[-1:])
        raise UsageError(
            f"--python: {python} is not a working Python {oldest} or later{said}; give one that is"
        )
    return Path(json.loads(done.stdout.splitlines()[-1]))


def _replace_file(source: str, target: str) -> None:
    """The earlier file may be read-only, as ipykernel's own icons are on some systems."""
    Path(target).unlink(missing_ok=True)
    shutil.copyfile(source, target)


def _require_ours_or_absent(folder: Path) -> None:
    try:
        is_ours = KERNEL_MODULE in json.loads((folder / "kernel.json").read_bytes())["argv"]
    except (FileNotFoundError, KeyError, TypeError, ValueError):
        is_ours = False
    if folder.exists() and not is_ours:
        raise UsageError(f"{folder} holds another kernel, which would be lost; give another --name")
