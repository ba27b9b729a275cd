"""Ordinary programs, each larger than its budget, give stock's output under a kernel limit."""

import pytest

from support import code, run_ebbtide, run_stock
from support.parity import CASES, assert_like_stock


@pytest.mark.parametrize(
    "name",
    [
        "access_transpose_columns",
        "alloc_zeros_resize",
        "file_save_load",
        "fork_isolation",
        "mapping_memmap_copy",
        "signals_faulthandler_masked",
        "socket_pair_stream",
        "threads_neighbour_slices",
    ],
)
def test_a_case_gives_stocks_digest(name):
    assert_like_stock(256, CASES / f"{name}.py")


def test_training_gives_stocks_bits():
    # With one thread each, the two runs do not spin on each other's cores.
    assert_like_stock(512, CASES / "train_gpt2.py", env={"OMP_NUM_THREADS": "1"})


def test_our_alignment_does_not_change_the_bits():
    """Stock's large blocks lie at 16 modulo 64, and vector code peels its loops by alignment."""
    program = code("""
        import hashlib
        import numpy as np
        import torch

        for dtype in (np.float32, np.float64):
            a = np.random.default_rng(0).standard_normal((517, 517)).astype(dtype)
            t, flat = torch.from_numpy(a), a.ravel()
            results = [
                a.sum(), a.sum(0), a.std(1), flat @ flat, a @ a[0], a @ a, np.exp(a), np.sin(a),
                np.einsum("ij,ij", a, a), np.fft.rfft(a), np.linalg.solve(a, a.T),
                t.sum(), t.mean(0), t.norm(), t.ravel() @ t.ravel(), t @ t[0], t @ t, t.tanh(),
                t.softmax(1), torch.layer_norm(t, [517]), torch.fft.rfft(t),
                torch.conv2d(t[None, None], t[None, None, :3, :3]),
            ]
            for result in results:
                print(hashlib.sha256(np.asarray(result).tobytes()).hexdigest())
        print(a.ctypes.data % 64)
    """)
    *ours, offset = run_ebbtide(*program, budget="512M").succeeded().stdout.split()
    assert offset == "0"
    assert ours == run_stock(*program).succeeded().stdout.split()[:-1]
