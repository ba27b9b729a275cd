"""The AArch64 wheel on an emulated machine, with base pages of 4 KiB and of 64 KiB.

Emulation keeps the host's order of memory accesses, and says nothing about speed.
"""

import arm_machine
import pytest
from arm_machine import Job

from support import code, require
from support.parity import assert_paged

pytestmark = pytest.mark.platform

KERNELS = {4: arm_machine.debian_kernel, 64: arm_machine.kernel_with_64_kib_pages}

# 144 MiB from the mimalloc inside PyTorch's libc10, which loads far sooner than all of PyTorch.
TENSOR_MEMORY = """
import ctypes

allocate = ctypes.CDLL("/packages/torch/lib/libc10.so")._ZN3c109alloc_cpuEm  # c10::alloc_cpu
allocate.restype, allocate.argtypes = ctypes.c_void_p, [ctypes.c_size_t]
blocks = dict(enumerate((allocate(4 << 20) for _ in range(36)), 1))
for value, block in blocks.items():
    ctypes.memset(block, value, 4 << 20)
    ctypes.memset(block + 77, 0, 1)
print(all(ctypes.string_at(at + 76, 3) == bytes([value, 0, value]) for value, at in blocks.items()))
"""


def paged(budget_mib, *arguments, env=None):
    flags = ["--budget", f"{budget_mib}M", "--stats", "stats.json"]
    return Job(budget_mib, ["python", "-m", "ebbtide", "run", *flags, *arguments], env or {})


def jobs():
    return {
        "page_size": Job(64, ["python", "-c", "import mmap; print(mmap.PAGESIZE)"]),
        "tensor_memory": paged(96, *code(TENSOR_MEMORY), env={"_EBBTIDE_COMPRESSION": "always"}),
    }


@pytest.fixture(scope="module")
def disk(tmp_path_factory):
    require("micromamba", "--version")
    return arm_machine.make_disk(tmp_path_factory.mktemp("programs"))


@pytest.fixture(scope="module", params=KERNELS, ids="{}KiB".format)
def page_kib(request):
    return request.param


@pytest.fixture(scope="module")
def outcomes(page_kib, disk, tmp_path_factory):
    return arm_machine.run_jobs(KERNELS[page_kib](), disk, jobs(), tmp_path_factory.mktemp("run"))


def test_the_base_pages_are_of_that_size(outcomes, page_kib):
    assert outcomes["page_size"].succeeded().stdout == f"{page_kib << 10}\n"


def test_pytorchs_allocator_is_paged_and_compressed(outcomes):
    outcome = outcomes["tensor_memory"].succeeded()
    assert outcome.stdout == "True\n"
    assert outcome.stats["compression_saved_bytes"] > 0
    assert_paged(outcome)
