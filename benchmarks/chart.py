"""Draws docs/speed.svg from the first table of docs/performance.md."""

from __future__ import annotations

import html
import itertools
import math

from benchmarks.models import ROOT

PAGE, CHART = ROOT / "docs" / "performance.md", ROOT / "docs" / "speed.svg"
COLUMN = "Fastest peer ÷ ours"
LEFT, TOP, ROW, WIDTH = 150, 56, 26, 700


def ratios(page: str) -> list[tuple[str, float]]:
    lines = itertools.dropwhile(lambda line: COLUMN not in line, page.splitlines())
    header, _, *rows = (
        [cell.strip(" *") for cell in line.strip("|").split("|")]
        for line in itertools.takewhile(lambda line: line.startswith("|"), lines)
    )
    return [(row[0], float(row[header.index(COLUMN)].split()[0])) for row in rows]


def draw(rows: list[tuple[str, float]]) -> str:
    """The last row is the mean. The background is its own, so that it reads on light and dark pages."""
    scale, bottom = (WIDTH - LEFT - 60) / (math.ceil(max(ratio for _, ratio in rows) * 4) / 4), TOP + ROW * len(rows)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 30}" width="{WIDTH}" '
        'font-family="sans-serif" font-size="13" fill="#1f2328">',
        '<rect width="100%" height="100%" rx="6" fill="#fff"/>',
        '<text x="16" y="24" font-size="15" font-weight="bold">'
        "Speed over the fastest of ONNX Runtime, OpenVINO and ncnn</text>",
        '<text x="16" y="42" fill="#59636e">float32, batch 1, two threads of an AMD Zen 3, no tuning</text>',
    ]
    for number, (name, ratio) in enumerate(rows):
        y, colour = TOP + ROW * number, "#0a3069" if number == len(rows) - 1 else "#54aeff"
        parts += [
            f'<text x="{LEFT - 10}" y="{y + 15}" text-anchor="end">{html.escape(name)}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{ratio * scale:.0f}" height="20" fill="{colour}"/>',
            f'<text x="{LEFT + ratio * scale + 6:.0f}" y="{y + 15}">{ratio:.2f}&#215;</text>',
        ]
    parity = f"{LEFT + scale:.0f}"
    parts += [
        f'<path d="M{parity} {TOP - 4}V{bottom + 2}" stroke="#cf222e" stroke-dasharray="4 3"/>',
        f'<text x="{parity}" y="{bottom + 18}" text-anchor="middle" fill="#cf222e">the fastest peer</text>',
    ]
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    CHART.write_text(draw(ratios(PAGE.read_text(encoding="utf-8"))), encoding="utf-8")
