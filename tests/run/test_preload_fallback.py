"""A process that cannot safely page all of its memory pages less, and says so once."""

import pytest

from ebbtide._system.capabilities import can_trap_system_calls
from support.c_programs import program, run_paged

pytestmark = pytest.mark.skipif(not can_trap_system_calls(), reason="no Syscall User Dispatch")


@pytest.mark.parametrize(
    ("scene", "env", "cause"),
    [
        ("accelerator", {}, "it uses an accelerator"),
        ("accelerator_after_more_than_the_budget", {}, "it uses an accelerator"),
        ("from_the_start", {"EBBTIDE_ALLOW_DMA": "1"}, "EBBTIDE_ALLOW_DMA is set"),
        ("in_a_sandbox", {}, "refuses Syscall User Dispatch"),
    ],
)
def test_it_pages_large_blocks_only(scene, env, cause):
    outcome = run_paged(program("fallback"), scene, torture=False, env=env).succeeded()
    (line,) = outcome.stderr.splitlines()
    assert "pages large blocks only" in line
    assert cause in line


def test_any_other_process_pages_it_all():
    outcome = run_paged(program("fallback"), "from_the_start", torture=False)
    assert "failed: !press_out" in outcome.stderr


def test_a_device_is_refused_however_it_is_opened():
    assert (
        "refused RDMA" in run_paged(program("fallback"), "rdma_past_the_hooks").succeeded().stderr
    )
