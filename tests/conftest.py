import os

import pytest

pytest.register_assert_rewrite("support")

# Threads that spin while they wait make a busy machine crawl.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")


@pytest.fixture(autouse=True)
def _without_user_settings(monkeypatch):
    """Only the spill directory is kept, since a machine may have no default that works."""
    for name in list(os.environ):
        if name.startswith("EBBTIDE_") and name != "EBBTIDE_SPILL_DIR":
            monkeypatch.delenv(name)
    monkeypatch.delenv("ARROW_DEFAULT_MEMORY_POOL", raising=False)
