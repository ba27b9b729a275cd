"""The reader of Python frames, against this interpreter and any in TEST_PYTHONS."""

import os
import shutil
import sys

import pytest

from support import ROOT, run

FOLDER = ROOT / "tests/python_lines"
PYTHONS = [sys.executable, *os.environ.get("TEST_PYTHONS", "").split()]


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    if shutil.which("c++") is None:
        pytest.skip("there is no C++ compiler")
    folder = tmp_path_factory.mktemp("probe")
    sources = [
        "preload/python/lines",
        "preload/python/stack",
        "preload/support/guarded_copy",
        *(f"platform/{name}" for name in ("system", "memory", "signals", "sync")),
    ]
    includes = "".join(f'#include "{name}.cpp"\n' for name in sources)
    (folder / "all.cpp").write_text(f'{includes}#include "{FOLDER}/probe.cpp"\n')
    flags = ["-std=c++20", "-O1", "-shared", "-fPIC", "-I", ROOT / "native"]
    run(["c++", *flags, "all.cpp", "-o", "probe.so"], cwd=folder).succeeded()
    return folder / "probe.so"


@pytest.mark.parametrize("python", PYTHONS)
def test_sites_agree_with_python(probe, python):
    outcome = run([python, FOLDER / "scenes.py", probe])
    assert outcome.succeeded().stdout == "agreed\n"


@pytest.mark.parametrize(
    "pretence",
    ["", "const unsigned long Py_Version = 0x036300F0; char PyCode_Type, Py_IsInitialized;"],
    ids=["not Python", "unknown version"],
)
def test_other_programs_have_no_sites(probe, tmp_path, pretence):
    source = pretence + "unsigned site_number(void); int main(void) { return 40 + site_number(); }"
    (tmp_path / "main.c").write_text(source)
    run(["cc", "main.c", probe, "-rdynamic", "-o", "main"], cwd=tmp_path).succeeded()
    assert run([tmp_path / "main"]).status == 40
