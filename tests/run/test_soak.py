"""A long run leaves nothing behind. benchmarks/soak.py also shows its time for each operation."""

import pytest

from support import ROOT, run_stock

FILLED = 15  # rounds, after which the planner forgets as much as it learns


@pytest.mark.long
def test_neither_mappings_nor_metadata_grow():
    outcome = run_stock(ROOT / "benchmarks" / "soak.py", timeout=1800).succeeded()
    names, *rows = (line.split() for line in outcome.stdout.splitlines())
    columns = {name: [float(row[index]) for row in rows] for index, name in enumerate(names)}
    assert columns["swept_gib"][-1] - columns["swept_gib"][FILLED] == 200
    assert "within the budget" in outcome.stderr

    # Each of 128 frames may lie alone between two holes. A leak would add 10,240 in one round.
    assert max(columns["mappings"]) < 600
    unpageable = columns["unpageable_kib"]
    assert min(unpageable[-3:]) < max(unpageable[FILLED - 1 : FILLED + 2]) + 512
