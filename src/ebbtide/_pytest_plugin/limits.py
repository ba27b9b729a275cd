"""Measures one marked test against its limit."""

import contextlib
from collections.abc import Iterator

import pytest

from ebbtide._base.errors import Error
from ebbtide._base.sizes import format_size, parse_size
from ebbtide._control.client import JobLink, size_request
from ebbtide._restart.ensure import is_in_job

FAILURE = pytest.StashKey[str]()
WHY_UNCHECKED = pytest.StashKey[str]()


@contextlib.contextmanager
def holding_to_limit(item: pytest.Item, marker: pytest.Mark) -> Iterator[None]:
    """The test runs whatever goes wrong here, and the verdict is left in its stash."""
    item.stash[FAILURE] = ""
    with contextlib.ExitStack() as cleanup:
        link = None
        with _failing_on_error(item):
            limit = _limit_of(marker)
            if reason := _why_unchecked(item):
                item.stash[WHY_UNCHECKED] = reason
            else:
                link = cleanup.enter_context(JobLink.to_own_job())
                link.start_measuring()
        yield
        with _failing_on_error(item):
            if link is not None and (peak := link.peak_growth()) > limit:
                item.stash[FAILURE] = (
                    f"ebbtide: the test's allocations peaked at {format_size(peak)}, which is "
                    f"{format_size(peak - limit)} over its limit of {format_size(limit)}"
                )


@contextlib.contextmanager
def _failing_on_error(item: pytest.Item) -> Iterator[None]:
    try:
        yield
    except (Error, TypeError, ValueError) as error:
        item.stash[FAILURE] = f"ebbtide_limit: {error}"


def _limit_of(marker: pytest.Mark) -> int:
    sizes = [*marker.args, *marker.kwargs.values()]
    if len(sizes) != 1 or marker.kwargs.keys() - {"size"} or "%" in str(sizes[0]):
        raise TypeError("give it one size, and no percentage, as in ebbtide_limit('200M')")
    return parse_size(size_request(sizes[0], "the limit"), whole=0)


def _why_unchecked(item: pytest.Item) -> str | None:
    if not is_in_job():
        return "give --ebbtide-budget SIZE"
    if getattr(item.config, "workerinput", {}).get("workercount", 1) > 1:
        return "the workers of pytest-xdist share one job, so run such tests with -n 0"
    return None
