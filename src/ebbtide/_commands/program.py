"""Works out the command that the words after the options of `ebbtide run` stand for."""

import contextlib
import os
import shlex
import shutil
import sys

from ebbtide._base.console import Console, UsageError
from ebbtide._commands.environments import users_python

PROGRAM_FORMS = "(SCRIPT | -m MODULE | -c CODE | [--] COMMAND) [ARGS]..."

_ELF_MAGIC = b"\x7fELF"


def command_for(program: list[str], console: Console) -> list[str]:
    """Whatever this Python can run, it runs. Only what it would fail on is taken for a command."""
    if program in ([], ["--"], ["-m"], ["-c"]):
        raise UsageError(f"nothing to run; write: ebbtide run [OPTIONS] {PROGRAM_FORMS}")
    first = program[0]
    if first == "--":
        return program[1:]
    is_option = first.startswith("-")
    if not is_option and _is_command(first):
        return program
    if not is_option and not os.path.exists(first):
        if not {".", "/"} & set(first):
            console.notice(f"{first} is neither a script nor a command on the PATH")
    elif python := users_python():
        console.notice(
            f"the program runs on ebbtide's own Python, in {sys.prefix}; for your packages, "
            f"write {shlex.quote(python)} before {first[:2] if is_option else first}"
        )
    return [sys.executable, *program]


def _is_command(word: str) -> bool:
    if (path := shutil.which(word)) is None:
        return False
    if os.path.isdir(word):
        return not any(os.path.exists(f"{word}/__main__.{kind}") for kind in ("py", "pyc"))
    if not os.path.exists(word):
        return True
    if not os.path.isfile(word) or not os.path.samefile(word, path):
        return False
    with contextlib.suppress(OSError), open(word, "rb") as file:
        return word.endswith(".sh") or file.read(len(_ELF_MAGIC)) == _ELF_MAGIC
    return False
