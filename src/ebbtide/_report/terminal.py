"""The report's summary for a terminal."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table

from ebbtide._base.sizes import format_size
from ebbtide._report import wording
from ebbtide._report.analysis import Analysis

_HOLDERS_SHOWN = 8
_UNWRAPPED = 1000


def print_summary(analysis: Analysis) -> None:
    # Names from the user's program must not be read as markup.
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _UNWRAPPED

    def show(heading: str, rows: Iterable[Sequence[str]], *, left: Sequence[int]) -> None:
        """The columns in `left` are text, and the others figures."""
        console.print(heading, style="bold")
        table = Table(box=None, show_header=False, padding=(0, 0, 0, 2))
        for row in rows:
            table.add_row(*row)
        for index, column in enumerate(table.columns):
            column.justify = "left" if index in left else "right"
            column.no_wrap, column.overflow = index not in left, "fold"
        for line in console.render_lines(table, pad=False):
            console.print("".join(segment.text for segment in line).rstrip(), soft_wrap=True)
        console.print()

    show(wording.command(analysis.run), wording.facts(analysis.run), left=(0, 2))
    if immovable := wording.immovable(analysis.run):
        show("What could not be moved, at its peak", immovable, left=(1,))
    if analysis.holders:
        show("Lines that hold the most at the peak", _holder_rows(analysis), left=(2,))
    points = (wording.curve_row(analysis, point) for point in analysis.curve.points)
    show(f"Predicted {wording.disk(analysis)}", [wording.CURVE_COLUMNS, *points], left=(5,))
    console.print(" ".join(wording.verdict(analysis)).strip(), style="bold")
    console.print(wording.recommendation(analysis))
    for caution in wording.cautions(analysis):
        console.print(caution, style="yellow")


def _holder_rows(analysis: Analysis) -> Iterable[Sequence[str]]:
    for holder in analysis.holders[:_HOLDERS_SHOWN]:
        place = "\n  ".join([wording.place(holder.frame), *wording.through(holder)])
        yield format_size(holder.size_bytes), wording.share(analysis, holder), place
