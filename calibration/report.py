"""A calibration's report: one HTML file, with its plots as SVG, that needs no script and no network."""

from collections.abc import Mapping
from html import escape

import numpy as np

from calibration.measurements import Measurement, Plot

# The SVG's size, and the edges of its plot area, in SVG units.
SVG_WIDTH = 720
SVG_HEIGHT = 250
PLOT_LEFT = 62
PLOT_RIGHT = SVG_WIDTH - 16
PLOT_TOP = 26
PLOT_BOTTOM = SVG_HEIGHT - 42
LEGEND_PITCH = 90
TICK_INTERVAL_COUNT = 6
CHANNEL_COLOURS = {"red": "#c62828", "green": "#2e7d32", "blue": "#1565c0"}
FALLBACK_COLOURS = ("#263238", "#ef6c00")
STYLE = """
body{font:15px/1.45 system-ui,sans-serif;color:#1c1c1c;background:#fff;
max-width:760px;margin:2em auto;padding:0 1em}
h2{border-bottom:1px solid #ccc;margin:1.6em 0 .3em}h2::first-letter{text-transform:uppercase}
th{text-align:left;font-weight:normal;padding-right:2em}td{font-weight:600}small{color:#555}
.note{background:#fff4d6;padding:.4em .7em}figure{margin:1.2em 0;break-inside:avoid}
figcaption{font-weight:600}
svg{width:100%;font-size:12px}line{stroke:#e2e2e2}polyline{fill:none;stroke-width:1.2;opacity:.8}
"""


def render_report(title: str, description: str, measurements: Mapping[str, Measurement]) -> str:
    """`measurements` is keyed by routine name."""
    sections = "".join(render_section(routine, measurement) for routine, measurement in measurements.items())
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        f'<meta name="viewport" content="width=device-width"><title>{escape(title)}</title>'
        f"<style>{STYLE}</style><h1>{escape(title)}</h1><p>{escape(description)}</p>"
        f"{sections or '<p>It was made elsewhere, so its figures are not known.</p>'}</html>\n"
    )


def render_section(routine: str, measurement: Measurement) -> str:
    rows = "".join(
        f"<tr><th>{escape(metric.label)}</th><td>{escape(metric.text)}</td></tr>"
        for metric in measurement.figures.values()
    )
    notes = "".join(f'<p class="note">{escape(note)}</p>' for note in measurement.notes)
    plots = "".join(map(render_plot, measurement.plots))
    heading = f"<h2>{escape(routine)}</h2><small>Measured {escape(measurement.made)}</small>"
    return f"{heading}<table>{rows}</table>{notes}{plots}"


def compute_ticks(values: list[float]) -> np.ndarray:
    """Return ticks that span `values`, at a step of 1, 2 or 5 times a power of ten."""
    low, high = min(values), max(values)
    min_step = (high - low or abs(high) or 1) / TICK_INTERVAL_COUNT
    decade = 10 ** np.floor(np.log10(min_step))
    step = next(decade * factor for factor in (1, 2, 5, 10) if decade * factor >= min_step * 0.999)
    first = np.floor(low / step)
    return np.arange(first, max(np.ceil(high / step), first + 1) + 1) * step


def render_plot(plot: Plot) -> str:
    x_ticks = compute_ticks([value for curve in plot.series for value in curve.x])
    y_ticks = compute_ticks([value for curve in plot.series for value in curve.y])

    def scale_x(values: list[float] | np.ndarray) -> np.ndarray:
        return np.interp(np.array(values), x_ticks[[0, -1]], (PLOT_LEFT, PLOT_RIGHT)).round(1)

    def scale_y(values: list[float] | np.ndarray) -> np.ndarray:
        return np.interp(np.array(values), y_ticks[[0, -1]], (PLOT_BOTTOM, PLOT_TOP)).round(1)

    elements = [
        render_text((PLOT_LEFT + PLOT_RIGHT) / 2, SVG_HEIGHT - 6, plot.x_label),
        f'<g transform="rotate(-90)">{render_text(-(PLOT_TOP + PLOT_BOTTOM) / 2, 12, plot.y_label)}</g>',
    ]
    # Adding 0 turns a tick of -0 into 0.
    for x, tick in zip(scale_x(x_ticks), x_ticks, strict=True):
        elements.append(f'<line x1="{x}" x2="{x}" y1="{PLOT_TOP}" y2="{PLOT_BOTTOM}"/>')
        elements.append(render_text(x, PLOT_BOTTOM + 16, f"{tick + 0:g}"))
    for y, tick in zip(scale_y(y_ticks), y_ticks, strict=True):
        elements.append(f'<line x1="{PLOT_LEFT}" x2="{PLOT_RIGHT}" y1="{y}" y2="{y}"/>')
        elements.append(render_text(PLOT_LEFT - 6, y + 4, f"{tick + 0:g}", "end"))
    for index, curve in enumerate(plot.series):
        colour = CHANNEL_COLOURS.get(curve.name, FALLBACK_COLOURS[index % 2])
        points = zip(scale_x(curve.x), scale_y(curve.y), strict=True)
        if curve.joined:
            vertices = " ".join(f"{x},{y}" for x, y in points)
            elements.append(f'<polyline stroke="{colour}" points="{vertices}"/>')
        else:
            markers = "".join(f'<circle cx="{x}" cy="{y}" r="2.2"/>' for x, y in points)
            elements.append(f'<g fill="{colour}" opacity=".6">{markers}</g>')
        if len(plot.series) > 1:
            legend = render_text(PLOT_LEFT + LEGEND_PITCH * index, 16, curve.name, "start")
            elements.append(f'<g fill="{colour}">{legend}</g>')
    return (
        f'<figure><figcaption>{escape(plot.title)}</figcaption><svg viewBox="0 0 {SVG_WIDTH} {SVG_HEIGHT}" '
        f'role="img" aria-label="{escape(plot.title)}">{"".join(elements)}</svg></figure>'
    )


def render_text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(text)}</text>'
