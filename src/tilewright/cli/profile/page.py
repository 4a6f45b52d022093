"""A profile as one HTML page. It has no script and loads nothing, and every name in it is escaped."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from html import escape

from tilewright.cli.profile import table
from tilewright.cli.profile.measure import Kernel, Profile, Roofline
from tilewright.cli.terminal import printable

# Okabe and Ito's colours, which most colour-blind readers can tell apart. The last is for all further kernels.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#999999")
_WIDTH, _LEFT, _RIGHT = 1000, 60, 970
_PLOT_TOP, _PLOT_BOTTOM = 25, 385
_TRACK_HEIGHT = 44
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_STYLE = """
:root { color-scheme: light dark; }
body { font: 14px/1.45 system-ui, sans-serif; max-width: 1000px; margin: 2em auto; padding: 0 1em; }
h1, dd, td:last-child { overflow-wrap: anywhere; }
h2 { margin: 1.6em 0 .4em; }
dl { display: grid; grid-template-columns: max-content 1fr; gap: .15em 1.2em; }
dd { margin: 0; }
dt, p { opacity: .7; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: .2em .7em; text-align: right; vertical-align: top; border-bottom: 1px solid #8883; }
.text { text-align: left; }
td:nth-child(-n + 2) { white-space: nowrap; }
tr:target { background: #e69f0044; }
i { display: inline-block; width: .8em; height: .8em; margin-right: .5em; }
svg { width: 100%; font-size: 12px; }
text { fill: currentColor; }
line { stroke: #8884; }
rect, circle { stroke: Canvas; stroke-width: .6; }
circle { fill-opacity: .75; }
polyline { fill: none; stroke: currentColor; stroke-width: 2; }
a:hover > * { stroke: currentColor; stroke-width: 2; }
"""


def html_page(profile: Profile) -> str:
    colours = dict(zip(profile.families(), itertools.chain(_COLOURS, itertools.repeat(_COLOURS[-1])), strict=False))
    title, kernels = _text(profile.model), table.slowest_first(profile)
    facts = "".join(f"<dt>{label}</dt><dd>{_text(text)}</dd>" for label, text in table.summary(profile))
    families = zip(table.family_rows(profile), colours.values(), strict=True)
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        f"<title>{title}: Tilewright profile</title><style>{_STYLE}</style><h1>{title}</h1><dl>{facts}</dl>",
        _table(table.FAMILY_COLUMNS, (("", row, colour) for row, colour in families)),
        "<h2>Timeline</h2><p>Each step's median time, in the order in which they run. Click one for its row.</p>",
        _timeline(profile, colours),
    ]
    for roofline in profile.rooflines:
        parts += [
            f"<h2>Roofline of {_text(roofline.device)}</h2>",
            "<p>A larger circle takes more time. Work is counted as the model defines it, so a step that needs less"
            " (Winograd, integers) or finds its data in a nearer cache can lie above the roof.</p>",
            _roofline_plot(profile, roofline, colours),
        ]
    rows = ((f' id="step{each.step}"', table.kernel_row(profile, each), colours[each.name]) for each in kernels)
    return "\n".join([*parts, "<h2>Steps, slowest first</h2>", _table(table.KERNEL_COLUMNS, rows), "</html>\n"])


def _text(text: str) -> str:
    return escape(printable(text))


def _table(columns: Sequence[str], rows: Iterable[tuple[str, Sequence[str], str]]) -> str:
    """A row is its attributes, its cells, and the colour of its kernel."""

    def cells(tag: str, texts: Sequence[str], colour: str = "") -> Iterable[str]:
        for column, text in zip(columns, texts, strict=True):
            style = ' class="text"' * (column in table.TEXT_COLUMNS)
            swatch = f'<i style="background: {colour}"></i>' if colour and column == "kernel" else ""
            yield f"<{tag}{style}>{swatch}{_text(text)}</{tag}>"

    body = (f"<tr{attributes}>{''.join(cells('td', texts, colour))}</tr>" for attributes, texts, colour in rows)
    return "\n".join([f"<table><tr>{''.join(cells('th', columns))}</tr>", *body, "</table>"])


def _svg(name: str, height: int, shapes: Iterable[str]) -> str:
    return "\n".join([f'<svg viewBox="0 0 {_WIDTH} {height}" aria-label="{name}">', *shapes, "</svg>"])


def _label(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{_text(text)}</text>'


def _line(x1: float, y1: float, x2: float, y2: float) -> str:
    return f'<line x1="{x1:.1f}" y1="{y1:.1f}" x2="{x2:.1f}" y2="{y2:.1f}"/>'


def _mark(kernel: Kernel, shape: str) -> str:
    """A shape that tells of its kernel when it is pointed at, and leads to its row."""
    figures = f"{kernel.ms:.3f} ms, {kernel.gflops:,.1f} GFLOP/s, {kernel.gbps:,.1f} GB/s"
    lines = map(_text, (f"step {kernel.step}, {kernel.name}: {figures}", *kernel.nodes))
    return f'<a href="#step{kernel.step}"><title>{"&#10;".join(lines)}</title>{shape}</a>'


def _timeline(profile: Profile, colours: Mapping[str, str]) -> str:
    tracks, total = list(dict.fromkeys(kernel.device for kernel in profile.kernels)), profile.kernels_ms or 1
    scale, bottom = (_RIGHT - _LEFT) / total, len(tracks) * _TRACK_HEIGHT
    decade = 10 ** math.floor(math.log10(total / 10))
    tick = next(decade * factor for factor in (1, 2, 5, 10) if total / (decade * factor) <= 10)
    shapes = [_label(_LEFT - 8, (n + 0.55) * _TRACK_HEIGHT, name or "copies", "end") for n, name in enumerate(tracks)]
    for ms in (tick * n for n in range(int(total / tick) + 1)):
        x = _LEFT + ms * scale
        shapes += [_line(x, 0, x, bottom + 4), _label(x, bottom + 18, f"{ms:g} ms")]
    for kernel in profile.kernels:
        place = f'x="{_LEFT + kernel.start_ms * scale:.2f}" y="{tracks.index(kernel.device) * _TRACK_HEIGHT + 2}"'
        size = f'width="{kernel.ms * scale:.2f}" height="{_TRACK_HEIGHT - 4}"'
        shapes.append(_mark(kernel, f'<rect {place} {size} fill="{colours[kernel.name]}"/>'))
    return _svg("Timeline", bottom + 24, shapes)


class _LogAxis:
    """From the power of ten below some values to the one above them."""

    def __init__(self, values: Sequence[float], start: float, end: float) -> None:
        self._low, self._high = math.floor(math.log10(min(values) / 1.2)), math.ceil(math.log10(max(values) * 1.2))
        self._start, self._length = start, end - start
        self.ticks = [10.0**power for power in range(self._low, self._high + 1)]

    def __call__(self, value: float) -> float:
        return self._start + self._length * (math.log10(value) - self._low) / (self._high - self._low)


def _roofline_plot(profile: Profile, roof: Roofline, colours: Mapping[str, str]) -> str:
    kernels = [each for each in table.slowest_first(profile) if each.device == roof.device and each.gflops * each.gbps]
    ridge = roof.gflops / roof.gbps
    x = _LogAxis([ridge, *(kernel.gflops / kernel.gbps for kernel in kernels)], _LEFT, _RIGHT)
    y = _LogAxis([roof.gflops, roof.gflops / 4, *(kernel.gflops for kernel in kernels)], _PLOT_BOTTOM, _PLOT_TOP)
    shapes = [_label(_LEFT, 12, "GFLOP/s"), _label((_LEFT + _RIGHT) / 2, _PLOT_BOTTOM + 38, "operations for each byte")]
    for tick in x.ticks:
        shapes += [_line(x(tick), _PLOT_TOP, x(tick), _PLOT_BOTTOM), _label(x(tick), _PLOT_BOTTOM + 18, f"{tick:g}")]
    for tick in y.ticks:
        shapes += [_line(_LEFT, y(tick), _RIGHT, y(tick)), _label(_LEFT - 8, y(tick) + 4, f"{tick:g}", "end")]
    first = max(x.ticks[0], y.ticks[0] / roof.gbps)
    corners = (first, first * roof.gbps), (ridge, roof.gflops), (x.ticks[-1], roof.gflops)
    shapes += [
        f'<polyline points="{" ".join(f"{x(a):.1f},{y(b):.1f}" for a, b in corners)}"/>',
        _label(_RIGHT - 6, y(roof.gflops) - 8, f"{roof.gflops:,.1f} GFLOP/s", "end"),
        _label(x(ridge) - 14, y(roof.gflops) - 2, f"{roof.gbps:,.1f} GB/s", "end"),
    ]
    for kernel in kernels:
        centre = f'cx="{x(kernel.gflops / kernel.gbps):.1f}" cy="{y(kernel.gflops):.1f}"'
        radius = 3 + 11 * math.sqrt(kernel.ms / kernels[0].ms)
        shapes.append(_mark(kernel, f'<circle {centre} r="{radius:.1f}" fill="{colours[kernel.name]}"/>'))
    return _svg("Roofline", _PLOT_BOTTOM + 46, shapes)
