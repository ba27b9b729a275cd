"""Turns the native core's refusals into exceptions that name the cause and a remedy."""

import errno
import os
from typing import TYPE_CHECKING

from ebbtide._base.errors import Error, OutOfMemory
from ebbtide._base.sizes import format_size

if TYPE_CHECKING:
    from ebbtide._library.engine import Engine

_HOLDERS_SHOWN = 5


def error_for(engine: "Engine", why: str, code: int, detail: str, request: int) -> Error:
    spill_file = f"the spill file in {str(engine.spill_dir)!r}"
    match why:
        case "over budget" | "would wait":
            return _out_of_budget(engine, request)
        case "over capacity":
            return _out_of_memory(
                engine,
                request,
                f"its budget, host cache and spill file hold {format_size(engine.capacity())}",
                f"free some buffers, or {engine.spill_remedy}",
            )
        case "no addresses":
            return _out_of_memory(
                engine, request, "it has run out of addresses or streams", "free some buffers"
            )
        case "spill write" if code in (errno.ENOSPC, errno.EDQUOT):
            return _out_of_memory(
                engine,
                request,
                f"{spill_file} cannot grow ({os.strerror(code)})",
                "make room on that disk, or choose another spill_dir",
            )
        case "spill write" | "spill read":
            return Error(f"cannot {why.split()[1]} {spill_file}: {os.strerror(code)}")
        case "checksum":
            return Error(f"{spill_file} returned other bytes than it was given")
        case "descriptor":
            return Error(f"the device {engine.name!r} cannot use its files: {os.strerror(code)}")
        case "driver" | "driver full" if not engine.is_open:
            return Error(f"cannot open {engine.name!r}: {detail}")
        case "driver full":
            return _out_of_memory(engine, request, detail, "lower the budget")
    return Error(f"the device {engine.name!r} failed: {detail or 'invalid request'}")


def _out_of_budget(engine: "Engine", request: int) -> OutOfMemory:
    if request > engine.budget():
        remedy = "raise the budget, or work in smaller pieces"
        return _out_of_memory(engine, request, "that is more than its whole budget", remedy)
    return _out_of_memory(
        engine,
        request,
        f"too few of its pages, {format_size(engine.page_size)} each, are free of pins",
        "drop views and pins that are no longer needed, or raise the budget",
    )


def _out_of_memory(engine: "Engine", request: int, cause: str, remedy: str) -> OutOfMemory:
    budget, pinned = engine.budget(), engine.totals()["pinned_bytes"]
    holders = sorted(engine.holders(), key=lambda each: -each.pinned_bytes)[:_HOLDERS_SHOWN]
    wanted = f"room for {format_size(request)}" if request else "room"
    largest = f" Largest holders: {', '.join(map(str, holders))}." if holders else ""
    return OutOfMemory(
        f"the device {engine.name!r} has no {wanted}: {cause}. The budget is "
        f"{format_size(budget)}, with {format_size(pinned)} pinned.{largest} "
        f"{remedy[0].upper()}{remedy[1:]}.",
        request,
        budget,
        pinned,
        holders,
    )
