"""Release 0.1.0's promises still hold. The files in released/ are never edited."""

import sys
from pathlib import Path

from support import ROOT, run_stock

RELEASED = ROOT / "tests" / "released"
PROGRAM_SECONDS = 550


def assert_prints_ok(name, *arguments):
    outcome = run_stock(RELEASED / name, *arguments, timeout=PROGRAM_SECONDS)
    assert outcome.succeeded().stdout.splitlines()[-1] == "ok"


def test_the_released_library_calls_still_work():
    assert_prints_ok("released_api.py")


def test_the_released_commands_and_files_still_work():
    ebbtide = Path(sys.executable).with_name("ebbtide")
    assert_prints_ok("released_cli.py", ebbtide, RELEASED / "stored")
