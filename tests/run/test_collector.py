"""Full collections are rarer while a process pages. Nothing else about the collector changes."""

import sys

import pytest

from ebbtide._system.capabilities import can_trap_system_calls
from support import code, run_ebbtide, run_stock

pytestmark = pytest.mark.skipif(
    not can_trap_system_calls() or sys.version_info >= (3, 14), reason="the collector is left alone"
)

PROGRAM = code("""
    import gc, time, weakref

    ballast = bytearray(b"x") * (160 << 20)
    kept = []
    for _ in range(30):
        kept += [[] for _ in range(20_000)]
        time.sleep(0.03)
    print(gc.get_stats()[2]["collections"])

    class Cycle:
        pass

    cycle = Cycle()
    cycle.itself, alive = cycle, weakref.ref(cycle)
    gc.collect()
    del cycle
    gc.collect()
    print(alive(), gc.get_threshold(), gc.isenabled(), gc.callbacks)
""")


def test_only_the_number_of_full_collections_changes():
    stock, paging = (
        outcome.succeeded().stdout.splitlines()
        for outcome in (run_stock(*PROGRAM), run_ebbtide(*PROGRAM, budget="160M"))
    )
    assert 0 < int(paging[0]) < int(stock[0])
    assert paging[1] == stock[1]
