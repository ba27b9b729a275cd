"""Writes ipykernel's own spec to a folder, and prints where the user's kernels belong.

It is run by its path on the kernel's Python, which may be old and need not have ebbtide.
"""

import sys

EXIT_TOO_OLD = 3
EXIT_NO_IPYKERNEL = 4
OLDEST_PYTHON = (3, 11)


def main() -> None:
    if sys.version_info < OLDEST_PYTHON:
        sys.exit(EXIT_TOO_OLD)
    try:
        from ipykernel.kernelspec import write_kernel_spec
        from jupyter_client.kernelspec import KernelSpecManager
    except ImportError:
        sys.exit(EXIT_NO_IPYKERNEL)
    import json

    write_kernel_spec(sys.argv[1])
    print("\n" + json.dumps(KernelSpecManager().user_kernel_dir))


if __name__ == "__main__":
    main()
