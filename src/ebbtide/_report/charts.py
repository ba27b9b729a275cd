"""The page's figures. None holds text from the user's program, which Plotly would read as HTML."""

from typing import Any

import numpy as np

from ebbtide._base.sizes import GIB, MIB
from ebbtide._report.analysis import Analysis
from ebbtide._report.timeline import Series, highest_of_each_stretch

Figure = dict[str, Any]

LINE_COLOURS = ("#2a6fb0", "#e08a2e", "#3a9a78", "#b5509c", "#7d6bc4", "#a8933a")
OTHER_COLOUR = "#b9c2cb"
_BLUE, _ORANGE, _GREEN = LINE_COLOURS[:3]
_PALE_BLUE, _SLATE, _RED, _INK, _GRID = "#bcd6ec", "#66727f", "#c2413b", "#24303c", "#e8ecf0"
_RATE_POINTS = 120


class _Unit:
    def __init__(self, largest: float) -> None:
        self.name, self._size = ("GiB", GIB) if largest >= 4 * GIB else ("MiB", MIB)

    def __call__(self, sizes: Any) -> Any:
        return np.round(np.asarray(sizes, float) / self._size, 2).tolist()


def memory_chart(analysis: Analysis) -> Figure:
    timeline = analysis.timeline
    # A page that has been read back keeps its copy on disk, and counts as resident alone.
    absent = np.maximum(timeline["live_bytes"] - timeline["resident_bytes"], 0)
    only_on_disk = np.minimum(timeline["spilled_bytes"], absent)
    parts = {
        "unpageable": (timeline["unpageable_bytes"], _SLATE),
        "resident": (timeline["resident_bytes"], _BLUE),
        "spilled": (only_on_disk, _PALE_BLUE),
    }
    total = np.sum([sizes for sizes, _ in parts.values()], axis=0)
    shown = highest_of_each_stretch(timeline.seconds, total)
    unit = _Unit(total.max())
    seconds = timeline.seconds[shown]
    areas = [
        _area(name, seconds, unit(sizes[shown]), colour, unit.name)
        for name, (sizes, colour) in parts.items()
    ]
    budget = _line(
        "budget", [0, seconds[-1]], unit([analysis.run.budget_bytes] * 2), _RED, unit.name
    )
    budget["line"]["dash"] = "dash"
    # A budget far above the job would flatten it.
    budget["visible"] = bool(analysis.run.budget_bytes <= 4 * total.max()) or "legendonly"
    return _figure([*areas, budget], _time_axis(analysis), unit.name)


def traffic_chart(analysis: Analysis) -> Figure:
    seconds, written = analysis.timeline.rate("spill_written_bytes", _RATE_POINTS)
    _, read = analysis.timeline.rate("spill_read_bytes", _RATE_POINTS)
    _, stalled = analysis.timeline.rate("stall_microseconds", _RATE_POINTS)
    unit = _Unit(max(written.max(), read.max()))
    rate = f"{unit.name}/s"
    stalls = _line("stalled", seconds, np.round(100 * stalled / 1e6).tolist(), OTHER_COLOUR, "%")
    stalls |= {"yaxis": "y2", "fill": "tozeroy", "line": {"width": 0}, "fillcolor": "#dfe4e9"}
    lines = [
        _line("written", seconds, unit(written), _ORANGE, rate),
        _line("read", seconds, unit(read), _BLUE, rate),
        stalls,
    ]
    figure = _figure(lines, _time_axis(analysis), rate, height=260)
    figure["layout"]["yaxis"] |= {"overlaying": "y2", "tickmode": "auto"}
    figure["layout"]["yaxis2"] = _right_axis("stalled, % of one thread")
    return figure


def lines_chart(analysis: Analysis) -> Figure:
    holdings = analysis.holdings
    start = analysis.timeline.start_microseconds
    seconds = np.maximum(analysis.recording.microseconds - start, 0) / 1e6
    shown = highest_of_each_stretch(seconds, holdings.live_bytes.astype(float))
    unit = _Unit(analysis.run.peak_live_bytes)
    rest = holdings.live_bytes[shown]
    areas = []
    for rank, (holder, colour) in enumerate(zip(analysis.holders, LINE_COLOURS, strict=False), 1):
        held = holdings.held_by(holder)[shown]
        rest = rest - held
        areas.append(_area(f"#{rank}", seconds[shown], unit(held), colour, unit.name))
    areas.append(_area("others", seconds[shown], unit(rest), OTHER_COLOUR, unit.name))
    for area in areas:
        area["line"]["shape"] = "hv"
    figure = _figure(areas, _time_axis(analysis), unit.name, height=280)
    if holdings.peak_step is not None:
        _mark(figure, float(seconds[holdings.peak_step]), "peak", _INK)
    return figure


def curve_chart(analysis: Analysis) -> Figure:
    points, run = analysis.curve.points, analysis.run
    across = _Unit(points[-1].budget_bytes)
    traffic = [point.read_bytes + point.written_bytes for point in points]
    unit = _Unit(max(traffic))
    budgets = across([point.budget_bytes for point in points])
    lines = [
        _line("disk traffic", budgets, unit(traffic), _BLUE, unit.name),
        _line("slowdown", budgets, [point.slowdown for point in points], _ORANGE, "x"),
    ]
    for line in lines:
        line["mode"] = "lines+markers"
    lines[1]["yaxis"] = "y2"
    if run.budget_bytes <= points[-1].budget_bytes:
        moved = unit([run.spill_read_bytes + run.spill_written_bytes])
        measured = _line("this run's traffic", across([run.budget_bytes]), moved, _INK, unit.name)
        lines.append(measured | {"mode": "markers", "marker": {"symbol": "diamond", "size": 11}})
    axis = {"title": {"text": f"budget, {across.name}"}, "hoverformat": ",~f", "tickformat": ",~f"}
    figure = _figure(lines, axis, f"read and written, {unit.name}", height=420)
    slowest = max(point.slowdown for point in points)
    figure["layout"]["yaxis2"] = _right_axis("slowdown") | {
        "overlaying": "y",
        "ticksuffix": "x",
        "tickmode": "auto",
        "range": [1, 1 + max(1.1 * (slowest - 1), 0.1)],
    }
    if analysis.run.is_whole:
        _mark(figure, across(analysis.curve.recommended.budget_bytes), "recommended", _GREEN)
    return figure


def _line(name: str, x: Any, y: list[float], colour: str, unit: str) -> Figure:
    return {
        "type": "scatter",
        "mode": "lines",
        "name": name,
        "x": np.round(x, 3).tolist(),
        "y": y,
        "line": {"color": colour, "width": 2},
        "hovertemplate": f"%{{y:,.4~r}} {unit}",
    }


def _area(name: str, x: Series, y: list[float], colour: str, unit: str) -> Figure:
    filled = {"stackgroup": "all", "fillcolor": colour, "line": {"color": colour, "width": 0}}
    return _line(name, x, y, colour, unit) | filled


def _time_axis(analysis: Analysis) -> Figure:
    return {"range": [0, analysis.run.elapsed_seconds], "ticksuffix": " s", "tickformat": ",~f"}


def _right_axis(title: str) -> Figure:
    return {"title": {"text": title}, "side": "right", "showgrid": False, "rangemode": "tozero"}


def _mark(figure: Figure, x: float, label: str, colour: str) -> None:
    upright = {"type": "line", "x0": x, "x1": x, "y0": 0, "y1": 1, "yref": "paper"}
    figure["layout"]["shapes"] = [
        upright | {"line": {"color": colour, "width": 1.5, "dash": "dot"}}
    ]
    above = {"x": x, "y": 1, "yref": "paper", "yanchor": "bottom", "showarrow": False}
    figure["layout"]["annotations"] = [above | {"text": label, "font": {"color": colour}}]


def _figure(data: list[Figure], x_axis: Figure, y_title: str, height: int = 320) -> Figure:
    y_axis = {"title": {"text": y_title}, "rangemode": "tozero", "tickformat": ",~f"}
    layout = {
        "height": height,
        "margin": {"l": 64, "r": 64, "t": 48, "b": 36},
        "font": {"family": "system-ui, sans-serif", "color": _INK, "size": 12},
        "hovermode": "x unified",
        "legend": {"orientation": "h", "traceorder": "normal", "y": 1.08, "yanchor": "bottom"},
        "xaxis": x_axis | {"automargin": True, "gridcolor": _GRID, "zeroline": False},
        "yaxis": y_axis | {"gridcolor": _GRID, "zerolinecolor": OTHER_COLOUR},
    }
    return {"data": data, "layout": layout}
