"""Charts as HTML: a title, a legend, and an SVG that upgrade.js swaps for a plotly chart."""

import json
from base64 import b64encode
from collections.abc import Sequence

from tpumagic.display.charts import RED, Chart, Curve
from tpumagic.display.figures import browser_figure
from tpumagic.display.markup import MUTED, WASH, Html, join, muted, row, tag
from tpumagic.display.svg import chart_svg
from tpumagic.display.wording import number

_SWATCHES = {
    "solid": "━━",
    "dash": "╸╸╸",
    "dot": "····",
    "dashdot": "╸·╸",
    "longdash": "━ ━",
    "longdashdot": "━·━",
}


def chart_grid(charts: Sequence[Chart], points: int, live_id: str | None = None, then: str = "") -> Html:
    """Draws about `points` points in all; the first chart gets a triple share.

    A chart keeps its zoom from frame to frame while `live_id` is the same. `then` follows the charts, and fills
    their last row where that would hold a single one.
    """
    share = points // (len(charts) + 2)
    cards = [_card(chart.thinned(share if index else 3 * share), live_id) for index, chart in enumerate(charts)]
    if then and len(cards) % 3 == 1:
        return row([*cards, tag("div", "flex:2 1 536px;min-width:0", then)])
    # Empty cards keep those of a short last row as wide as the rest.
    return join([row([*cards, *[tag("div", "flex:1 1 260px;margin-right:8px")] * 2]), then])


def _card(chart: Chart, live_id: str | None) -> Html:
    title = tag("div", "font-weight:600", chart.title)
    if chart.curves:
        body = [_plot(chart, live_id), *map(_legend_entry, chart.curves)]
    else:
        body = [tag("div", f"{MUTED};text-align:center;padding:70px 0;background-color:{WASH}", "no values yet")]
    return tag("div", "flex:1 1 260px;width:320px;min-width:0;margin:12px 8px 0 0", title, *body)


def _plot(chart: Chart, live_id: str | None) -> Html:
    svg = chart_svg(chart)
    if live_id:
        picture = Html(svg)  # an image would flicker as each frame decodes
    else:
        # An untrusted notebook loses inline SVG, but keeps images.
        source = "data:image/svg+xml;base64," + b64encode(svg.encode()).decode()
        picture = tag("img", "width:100%;margin:0;display:block", src=source, alt=f"{chart.title} by {chart.x_label}")
    figure = json.dumps(browser_figure(chart), separators=(",", ":"), ensure_ascii=False)
    identity = {"data_live": f"{live_id}/{chart.key}"} if live_id else {}
    return tag("div", "position:relative", picture, class_="tpumagic-chart", data_figure=figure, **identity)


def _legend_entry(curve: Curve) -> Html:
    swatch = tag("b", f"color:{curve.colour}", _SWATCHES[curve.dash])
    source = curve.source and tag("span", MUTED, f" ({curve.source})")
    entry = [swatch, f" {curve.name}", source]
    if marked := curve.non_finite_x:
        entry += [tag("div", "", tag("b", f"color:{RED}", "✕"), f" NaN or inf, first at step {number(marked[0])}")]
    return tag("div", "font-size:12px", *entry)


def undrawn(charts: Sequence[Chart], where: str) -> Html:
    names = ", ".join(chart.title for chart in charts[:16]) + (", …" if len(charts) > 16 else "")
    return muted(f"Also logged: {names}. {where}") if charts else Html()
