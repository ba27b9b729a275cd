"""Tells Jupyter about the kernel."""

import json
import re
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ebbtide._base.console import UsageError

_KERNEL_MODULE = "ebbtide._notebook.kernel"
_NAME = re.compile(r"[a-z0-9][a-z0-9._-]*", re.ASCII | re.IGNORECASE)


def install_kernel(name: str, title: str, flags: Sequence[str], prefix: Path | None) -> Path:
    """`flags` are for `ebbtide run`. Returns the kernel's folder."""
    if not _NAME.fullmatch(name):
        raise UsageError(f"--name: {name!r} will not do for Jupyter; use letters, digits and . _ -")
    try:
        from ipykernel.kernelspec import write_kernel_spec
        from jupyter_client.kernelspec import KernelSpecManager
    except ImportError:
        raise UsageError(
            f"this Python has no ipykernel; run: {sys.executable} -m pip install ipykernel"
        ) from None

    manager = KernelSpecManager()
    kernels = prefix / "share/jupyter/kernels" if prefix else Path(manager.user_kernel_dir)
    # The launcher is quiet, since its stderr is the Jupyter server's terminal.
    launcher = [sys.executable, "-P", "-m", "ebbtide", "run", "--quiet", *flags, "--"]
    # The debugger cannot stop in frozen modules.
    kernel = [sys.executable, "-Xfrozen_modules=off", "-m", _KERNEL_MODULE]
    fields = {"argv": [*launcher, *kernel, "-f", "{connection_file}"], "display_name": title}
    try:
        _require_ours_or_absent(kernels / name.lower())
        with tempfile.TemporaryDirectory() as scratch:
            draft = write_kernel_spec(Path(scratch, "kernel"), overrides=fields)
            return Path(
                manager.install_kernel_spec(
                    draft, name, user=prefix is None, prefix=None if prefix is None else str(prefix)
                )
            )
    except OSError as error:
        raise UsageError(
            f"cannot install in {kernels}: {error.strerror}; choose another place with --prefix"
        ) from None


def _require_ours_or_absent(folder: Path) -> None:
    try:
        is_ours = _KERNEL_MODULE in json.loads((folder / "kernel.json").read_bytes())["argv"]
    except (FileNotFoundError, KeyError, TypeError, ValueError):
        is_ours = False
    if folder.exists() and not is_ours:
        raise UsageError(f"{folder} holds another kernel, which would be lost; give another --name")
