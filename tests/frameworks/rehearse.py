"""Runs a PyTorch program for a GPU on the stand-in: `rehearse.py FAKES PROGRAM ARGUMENTS...`.

FAKES is a folder that holds the built libcuda.so.1 and libframework.so.
"""

import runpy
import sys
from pathlib import Path

from support import GIB
from support.accelerators import Framework

PAGE = 256 * 1024


def main():
    fakes, sys.argv = Path(sys.argv[1]), sys.argv[2:]
    framework = Framework(fakes / "libframework.so")
    from support import torch_stand_in  # which loads PyTorch

    torch_stand_in.stand_in("cuda", fakes / "libcuda.so.1", framework, page=PAGE, capacity=4 * GIB)
    torch_stand_in.accept_cuda_as_a_device()
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
