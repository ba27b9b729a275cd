"""The program that installed kernel specs run under the launcher. They name it, so it cannot move.

Its arguments are `[--python INTERPRETER] IPYKERNEL_ARGUMENTS... [--farewell]`.
"""

import os
import sys

_BOOTSTRAP = os.path.join(os.path.dirname(__file__), "bootstrap.py")


def main() -> None:
    if sys.argv[1:2] == ["--python"]:
        _continue_in(sys.argv[2], sys.argv[3:])
    # A notebook's own files must not shadow what the kernel imports. IPython puts this back.
    if sys.path[0] in ("", os.getcwd()):
        del sys.path[0]
    from ebbtide._notebook import kernel_app

    kernel_app.main()


def _continue_in(python: str, arguments: list[str]) -> None:
    try:
        # The debugger cannot stop in frozen modules.
        os.execv(python, [python, "-Xfrozen_modules=off", _BOOTSTRAP, *arguments])
    except OSError as error:
        sys.exit(
            f"ebbtide: error: cannot start {python!r}: {error.strerror}; "
            "run `ebbtide kernel install --python` again"
        )


if __name__ == "__main__":
    main()
