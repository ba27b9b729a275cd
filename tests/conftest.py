import os
import signal

import pytest

pytest.register_assert_rewrite("support")

# Threads that spin while they wait make a busy machine crawl.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

# Every job checks the engine's invariants as it works, and stops if one is broken.
os.environ["_EBBTIDE_CHECKS"] = "on"

# Under nohup or in the background these come ignored, and programs under test would inherit that.
for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(
            number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
        )


@pytest.fixture(autouse=True)
def _without_user_settings(monkeypatch):
    """Only the spill directory is kept, since a machine may have no default that works."""
    for name in list(os.environ):
        if name.startswith("EBBTIDE_") and name != "EBBTIDE_SPILL_DIR":
            monkeypatch.delenv(name)
    monkeypatch.delenv("JOBLIB_TEMP_FOLDER", raising=False)
    monkeypatch.delenv("ARROW_DEFAULT_MEMORY_POOL", raising=False)
