"""The C++ keeps to the order of layers that CONTRIBUTING.md gives."""

import re

import pytest

from support import ROOT

NATIVE = ROOT / "native"
SOURCES = {
    path.relative_to(NATIVE).as_posix(): path.read_text() for path in sorted(NATIVE.rglob("*.?pp"))
}
GUIDE = (ROOT / "CONTRIBUTING.md").read_text()


def depths_in_guide(root):
    """The row of each folder in the table that is headed by `root`."""
    rows = GUIDE.partition(f"| `{root}` |")[2].partition("\n\n")[0].splitlines()[2:]
    cells = (row.split("|")[1] for row in rows)
    return {name: depth for depth, cell in enumerate(cells) for name in re.findall(r"\w+", cell)}


def upward_includes(sources, prefix, depths):
    for path, text in sources.items():
        for included in re.findall(r'^#include "(.+)"', text, re.MULTILINE):
            if path.startswith(prefix) and included.startswith(prefix):
                user, used = (name.removeprefix(prefix).split("/")[0] for name in (path, included))
                if user != used and depths[used] <= depths[user]:
                    yield path, included


def sources_that_match(pattern):
    return [path for path, text in SOURCES.items() if re.search(pattern, text)]


@pytest.mark.parametrize("prefix", ["", "preload/"])
def test_includes_point_down(prefix):
    assert list(upward_includes(SOURCES, prefix, depths_in_guide(f"native/{prefix}"))) == []


@pytest.mark.parametrize("included", ["residency/frames.hpp", "policy/window.hpp"])
def test_an_include_upwards_or_sideways_is_found(included):
    sources = {"storage/tier.hpp": f'#include "pages/page.hpp"\n#include "{included}"\n'}
    found = upward_includes(sources, "", depths_in_guide("native/"))
    assert list(found) == [("storage/tier.hpp", included)]


def test_only_the_platform_and_the_hooks_make_raw_system_calls():
    callers = sources_that_match(r"\bSYS_\w+")
    assert [path for path in callers if not path.startswith(("platform/", "preload/hooks/"))] == []


def test_the_policy_and_the_ledger_are_given_the_time():
    readers = sources_that_match(r"sys::(now|thread_time)\(")
    assert [path for path in readers if path.startswith(("policy/", "ledger/"))] == []
