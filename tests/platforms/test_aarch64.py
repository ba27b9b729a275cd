"""The AArch64 wheel on an emulated machine, with base pages of 4 KiB and of 64 KiB.

Emulation keeps the host's order of memory accesses, and says nothing about speed.
"""

import arm_machine
import pytest
from arm_machine import Job
from jobs import assert_like_stock, findings_of
from toolchain import Toolchain

from support import code, require
from support.c_programs import cases_of, compile_into
from support.parity import assert_paged

pytestmark = [pytest.mark.platform, pytest.mark.timeout(3600)]

KERNELS = {4: arm_machine.debian_kernel, 64: arm_machine.kernel_with_64_kib_pages}
CASES = ("file_save_load", "fork_isolation", "signals_faulthandler_masked")
C_PROGRAMS = (
    *("transfers", "small_calls", "descriptors", "memory", "threads", "last_thread"),
    *("signals", "signal_stacks", "handlers", "wakeups", "libc_versions"),
)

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

# Each step keeps 224 MiB of activations, and does little arithmetic.
TRAINING = """
import hashlib
import torch

weights = (torch.arange(4 << 20) / (4 << 20)).requires_grad_()
for _ in range(2):
    value = weights
    for _ in range(14):
        value = value * weights
    (gradient,) = torch.autograd.grad(value.sum(), weights)
    weights.data -= gradient / 1024
print(hashlib.sha256(weights.detach().numpy()).hexdigest())
"""


def paged(budget_mib, *arguments, env=None):
    flags = ["--budget", f"{budget_mib}M", "--stats", "stats.json"]
    return Job(budget_mib, ["python", "-m", "ebbtide", "run", *flags, *arguments], env or {})


@pytest.fixture(scope="module")
def disk(tmp_path_factory):
    require("micromamba", "--version")
    programs = tmp_path_factory.mktemp("programs")
    for name in C_PROGRAMS:
        compile_into(programs, Toolchain.install("aarch64").tool("gcc"), name)
    return arm_machine.make_disk(programs)


@pytest.fixture(scope="module", params=KERNELS, ids="{}KiB".format)
def page_kib(request):
    return request.param


@pytest.fixture
def run_there(page_kib, disk, tmp_path):
    return lambda *jobs: arm_machine.run_jobs(KERNELS[page_kib](), disk, jobs, tmp_path)


def test_doctor_passes_on_base_pages_of_that_size(run_there, page_kib):
    page_size, doctor = run_there(
        Job(64, ["python", *code("import mmap; print(mmap.PAGESIZE)")]),
        Job(256, ["python", "-m", "ebbtide", "doctor", "--json"]),
    )
    assert page_size.succeeded().stdout == f"{page_kib << 10}\n"
    findings = findings_of(doctor)
    assert findings["installation"]["detail"].endswith("on aarch64")
    assert findings["round trip"]["verdict"] == "ok"


@pytest.mark.parametrize("name", C_PROGRAMS)
def test_a_c_programs_cases_pass(run_there, name):
    """One launcher runs them all, since it is slow to start."""
    cases = [case for _, case in cases_of(name)]
    one = f"mkdir $case; (cd $case; timeout 200 /programs/{name} $case >&2); echo $case $?"
    script = f"for case in {' '.join(cases)}; do {one}; done"
    (outcome,) = run_there(paged(64, "--quiet", "--torture", "--", "sh", "-c", script))
    assert outcome.stdout.splitlines() == [f"{case} 0" for case in cases], outcome.stderr
    assert outcome.stats["spill_written_bytes"] > 0


@pytest.mark.parametrize("case", CASES)
def test_a_case_gives_stocks_digest(run_there, case):
    assert_like_stock(*run_there(paged(256, f"/cases/{case}.py")), case)


def test_pytorchs_allocator_is_paged_and_compressed(run_there):
    (outcome,) = run_there(paged(96, *code(TENSOR_MEMORY), env={"_EBBTIDE_COMPRESSION": "always"}))
    assert outcome.succeeded().stdout == "True\n"
    assert outcome.stats["compression_saved_bytes"] > 0
    assert_paged(outcome)


def test_pytorch_trains_to_stocks_bits(run_there):
    stock, ours = run_there(Job(2048, ["python", *code(TRAINING)]), paged(320, *code(TRAINING)))
    assert ours.succeeded().stdout == stock.succeeded().stdout
    assert_paged(ours)
