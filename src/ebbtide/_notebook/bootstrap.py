"""Starts the kernel in an environment that need not have ebbtide. It is run by its path.

The kernel's modules are borrowed from beside this file, and then forgotten. So the notebook imports
only what its own environment has.
"""

import sys


def main() -> None:
    if not sys.flags.safe_path:
        del sys.path[0]  # this file's directory
    from importlib import import_module, util
    from pathlib import Path

    spec = util.spec_from_file_location("ebbtide", Path(__file__).parents[1] / "__init__.py")
    assert spec is not None
    assert spec.loader is not None
    sys.modules["ebbtide"] = package = util.module_from_spec(spec)
    spec.loader.exec_module(package)
    kernel_app = import_module("ebbtide._notebook.kernel_app")
    for name in [name for name in sys.modules if name.partition(".")[0] == "ebbtide"]:
        del sys.modules[name]
    kernel_app.main()


if __name__ == "__main__":
    main()
