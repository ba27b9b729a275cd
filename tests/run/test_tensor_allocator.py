"""Where calls cannot be trapped, as on AArch64, PyTorch's own allocator is still paged."""

import shutil

import pytest

from support import WITHOUT_TRAPS
from support.c_programs import library, program, run_paged


@pytest.mark.parametrize(
    ("name", "env", "fate"),
    [
        ("libc10.so", {}, "paged"),
        ("libc10_cuda.so", {}, "kept"),
        ("libc10.so", {"EBBTIDE_ALLOW_DMA": "1"}, "kept"),
    ],
)
def test_only_its_mappings_are_paged_without_traps(tmp_path, name, env, fate):
    path = shutil.copy(library("mapping_library"), tmp_path / name)
    outcome = run_paged(program("anonymous"), "maps_in_a_library", path, env=env | WITHOUT_TRAPS)
    assert outcome.succeeded().stdout == f"{fate}\n"
