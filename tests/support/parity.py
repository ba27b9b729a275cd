"""Compares a program under `ebbtide run` with the same program on stock Python."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

from support import MIB, ROOT, Outcome, Word, run_ebbtide, run_stock

CASES = ROOT / "tests" / "cases"


def run_within(budget_mib: int, *program: Word, **options: Any) -> Outcome:
    """Runs `program` with budget and kernel limit alike. It must succeed, and have had to page."""
    outcome = run_ebbtide(*program, budget=f"{budget_mib}M", cap_mib=budget_mib, **options)
    assert_paged(outcome.succeeded())
    return outcome


def assert_paged(outcome: Outcome) -> None:
    assert outcome.stats["budget_held"], outcome.stderr
    assert min(outcome.stats["spill_written_bytes"], outcome.stats["spill_read_bytes"]) > 32 * MIB
    assert warnings_in(outcome) == []


def warnings_in(outcome: Outcome) -> list[str]:
    """Leaves out the thrashing warning, which depends on how busy the machine is."""
    lines = outcome.stderr.splitlines()
    return [line for line in lines if "ebbtide: warning" in line and "thrashing" not in line]


def assert_like_stock(budget_mib: int, *program: Word, **options: Any) -> Outcome:
    """As `run_within`, and the output must be stock's."""
    with ThreadPoolExecutor(1) as beside:
        stock = beside.submit(run_stock, *program, **options)
        outcome = run_within(budget_mib, *program, **options)
    assert outcome.stdout == stock.result().succeeded().stdout != ""
    return outcome
