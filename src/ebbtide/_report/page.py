"""The report as one page of HTML, which loads nothing else."""

from collections.abc import Iterable
from html import escape
from importlib import resources
from string import Template

import plotly.io  # type: ignore[import-untyped]
import plotly.offline  # type: ignore[import-untyped]

import ebbtide
from ebbtide._base.console import printable
from ebbtide._base.sizes import format_size
from ebbtide._report import charts, wording
from ebbtide._report.analysis import Analysis
from ebbtide._report.holders import Holder

_CHART_OPTIONS = {"displaylogo": False, "modeBarButtons": [["zoom2d", "pan2d", "resetScale2d"]]}


def render_page(analysis: Analysis) -> str:
    verdict, budget_flag = wording.verdict(analysis)
    texts = {
        "command": wording.command(analysis.run),
        "verdict": verdict,
        "budget_flag": budget_flag,
        "recommendation": wording.recommendation(analysis),
        "disk": wording.disk(analysis),
        "version": ebbtide.__version__,
    }
    curve_rows = (wording.curve_row(analysis, point) for point in analysis.curve.points)
    template = Template(resources.files(__package__).joinpath("page.html").read_text("utf-8"))
    return template.substitute(
        {name: escape(text) for name, text in texts.items()},
        plotly=plotly.offline.get_plotlyjs(),
        facts="".join(
            f"<div>{_tags('dt', [name])}{_tags('dd', [figure, remark])}</div>"
            for name, figure, remark in wording.facts(analysis.run)
        ),
        cautions=_tags("p", wording.cautions(analysis)),
        immovable_rows="".join(
            f"<tr>{_tags('td', row)}</tr>" for row in wording.immovable(analysis.run)
        ),
        curve_columns=_tags("th", wording.CURVE_COLUMNS),
        curve_rows="".join(
            f'<tr class="{"chosen" if row[-1] == "recommended" else ""}">{_tags("td", row)}</tr>'
            for row in curve_rows
        ),
        holder_rows="".join(
            _holder_row(analysis, rank, holder) for rank, holder in enumerate(analysis.holders)
        ),
        curve_chart=_chart("curve", charts.curve_chart(analysis)),
        memory_chart=_chart("memory", charts.memory_chart(analysis)),
        traffic_chart=_chart("traffic", charts.traffic_chart(analysis)),
        lines_chart=_chart("lines", charts.lines_chart(analysis)),
    )


def _tags(tag: str, texts: Iterable[str]) -> str:
    return "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts)


def _holder_row(analysis: Analysis, rank: int, holder: Holder) -> str:
    colour = [*charts.LINE_COLOURS[rank:], charts.OTHER_COLOUR][0]
    path = escape(printable(holder.frame.file)) if holder.frame else ""
    share = wording.share(analysis, holder)
    return (
        f'<tr><td><i style="background:{colour}"></i>#{rank + 1}</td>'
        f'<td title="{path}">{_tags("code", [wording.place(holder.frame)])}'
        f"{_tags('small', wording.through(holder))}</td>"
        f"{_tags('td', [format_size(holder.size_bytes), f'{holder.blocks:,}', share])}"
        f'<td><b style="width:{share};background:{colour}"></b></td></tr>'
    )


def _chart(name: str, figure: charts.Figure) -> str:
    html: str = plotly.io.to_html(
        figure,
        config=_CHART_OPTIONS,
        include_plotlyjs=False,
        full_html=False,
        validate=False,
        div_id=name,
    )
    return html
