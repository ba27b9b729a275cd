"""The real frameworks on a real NVIDIA GPU: each program prints what it prints without ebbtide."""

import functools
import sys

import pytest

from support import GIB, ROOT, require, run_ebbtide, run_stock
from support.accelerators import require_hardware

PROGRAMS = ROOT / "tests" / "frameworks" / "cuda_programs.py"


@pytest.fixture(autouse=True)
def _needs_a_gpu():
    require_hardware("cuda:0")
    require(sys.executable, "-c", "import torch; torch.cuda.init()")


@functools.cache
def output_of(name, way):
    return run_stock(PROGRAMS, name, way).succeeded().stdout


@pytest.mark.parametrize("way", ["install", "offload"])
@pytest.mark.parametrize(
    "name",
    [
        "transformer_in_bfloat16",
        "convolutions",
        "recurrent_network",
        "libraries",
        "side_streams",
        "threads",
        "host_copies",
        "triton_kernel",
        "running_out",
    ],
)
def test_pytorch(name, way):
    assert output_of(name, way) == output_of(name, "stock")


def test_cupy():
    pytest.importorskip("cupy")
    assert output_of("cupy_arrays", "install") == output_of("cupy_arrays", "stock")


def test_a_program_that_uses_the_gpu_has_its_host_memory_paged():
    outcome = run_ebbtide(PROGRAMS, "large_host_arrays", "stock", budget="2500M").succeeded()
    assert outcome.stdout == output_of("large_host_arrays", "stock")
    assert outcome.stats["spill_read_bytes"] > GIB
