"""Training in MindSpore, PyTorch and JAX gives stock's bits at a tight budget.

Their kernels are generated at run time, and each instruction set's use the stack and the registers
in their own way. So each set that the processor has is tried.
"""

import re
from pathlib import Path

import pytest

from support import ROOT, run
from support.parity import CASES, assert_like_stock, run_within

pytestmark = pytest.mark.long

MINDSPORE_PYTHON = ROOT / ".venv" / "mindspore" / "bin" / "python"
TRAINING_SECONDS = 1500

# By its flag in /proc/cpuinfo: the set's name in oneDNN, ATen, MKL and XLA.
INSTRUCTION_SETS = {
    "sse4_2": ("SSE41", "default", "SSE4_2", "SSE4_2"),
    "avx": ("AVX", "default", "SSE4_2", "AVX"),
    "avx2": ("AVX2", "avx2", "AVX2", "AVX2"),
    "avx512vl": ("AVX512_CORE", "avx512", "AVX512", "AVX512"),
    "amx_tile": ("AVX512_CORE_AMX", "avx512", "AVX512_E4", "AMX"),
}
PROCESSOR_FLAGS = set(Path("/proc/cpuinfo").read_text().split())


def limited_to(instruction_set):
    """An environment that limits each library to the instruction set; "best" sets no limit."""
    if instruction_set == "best":
        return {}
    if instruction_set not in PROCESSOR_FLAGS:
        pytest.skip(f"the processor has no {instruction_set}")
    onednn, aten, mkl, xla = INSTRUCTION_SETS[instruction_set]
    return {
        "DNNL_MAX_CPU_ISA": onednn,
        "ATEN_CPU_CAPABILITY": aten,
        "MKL_ENABLE_INSTRUCTIONS": mkl,
        "XLA_FLAGS": f"--xla_cpu_max_isa={xla}",
    }


@pytest.mark.parametrize("instruction_set", ["best", "avx2"])
@pytest.mark.parametrize("mode", ["graph", "pynative"])
def test_mindspore_trains_in_a_third_of_its_peak(tmp_path, mode, instruction_set):
    assert MINDSPORE_PYTHON.exists(), "`make test-long` installs MindSpore"
    program = [MINDSPORE_PYTHON, CASES / "train_mindspore.py", mode]
    options = {"env": limited_to(instruction_set), "cwd": tmp_path, "timeout": TRAINING_SECONDS}
    stock = run(program, **options).succeeded()
    peak_mib = int(re.search(r"^peak (\d+)$", stock.stderr, re.MULTILINE)[1])
    paged = run_within(peak_mib // 3, "--", *program, **options)
    print(f"stock's peak is {peak_mib} MiB; {paged.stats['spill_read_bytes'] >> 20} MiB were read")
    assert "digest" in stock.stdout
    assert paged.stdout == stock.stdout


@pytest.mark.parametrize("instruction_set", ["best", *INSTRUCTION_SETS])
@pytest.mark.parametrize("model", ["convolution", "rnn", "attention"])
@pytest.mark.parametrize(
    ("framework", "budget_mib"), [("torch", 448), ("jax", 384)], ids=["torch", "jax"]
)
def test_training_gives_stocks_digest(framework, budget_mib, model, instruction_set):
    environment = limited_to(instruction_set) | {"JAX_PLATFORMS": "cpu"}
    program = CASES / f"train_{framework}.py"
    paged = assert_like_stock(budget_mib, program, model, env=environment, timeout=TRAINING_SECONDS)
    print(f"{paged.stats['spill_read_bytes'] >> 20} MiB were read")
