"""Inline SVG."""

from collections.abc import Mapping, Sequence
from html import escape

from fedge_admin.curves import Point, share, thinned
from fedge_admin.output import cell

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 340, 180, 58, 16, 10, 24
_STRIP_CELLS = 100


def curve(title: str, lines: Mapping[str, Sequence[Point]], marks: Mapping[str, int]) -> str:
    """Up to two lines over the rounds. `marks` are rounds to point out, by their labels."""
    rounds, values = zip(*(point for line in lines.values() for point in line), strict=True)
    first, last, low, high = min(rounds), max(rounds), min(values), max(values)

    def x(number: float) -> str:
        return f"{_LEFT + share(number, first, last) * (_WIDTH - _LEFT - _RIGHT):.1f}"

    def y(value: float) -> str:
        return f"{_TOP + (1 - share(value, low, high)) * (_HEIGHT - _TOP - _BOTTOM):.1f}"

    parts, legend = [], []
    for value in sorted({low, low / 2 + high / 2, high}):
        parts.append(f'<path class="grid" d="M{_LEFT} {y(value)}H{_WIDTH - _RIGHT}"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y(value)}" dy="4" text-anchor="end">{cell(float(value))}</text>')
    for number in sorted({first, (first + last) // 2, last}):
        parts.append(f'<text x="{x(number)}" y="{_HEIGHT - 6}" text-anchor="middle">{number}</text>')
    for label, number in marks.items():
        if first <= number <= last:
            line = f"M{x(number)} {_TOP}V{_HEIGHT - _BOTTOM}"
            parts.append(f'<path class="mark" d="{line}"><title>{label}: round {number}</title></path>')
    for index, (name, points) in enumerate(lines.items()):
        path = " ".join(f"{x(number)},{y(value)}" for number, value in thinned(points, 2 * _WIDTH))
        parts.append(f'<polyline class="c{index}" points="{path}"/>')
        for number, value in points if len(points) <= 40 else points[-1:]:
            tip = f"<title>round {number}: {cell(value)}</title>"
            parts.append(f'<circle class="c{index}" cx="{x(number)}" cy="{y(value)}" r="2.2">{tip}</circle>')
        legend.append(f'<span class="c{index}">{escape(name) if len(lines) > 1 else ""} {cell(points[-1][1])}</span>')
    return (
        f"<figure><figcaption><b>{escape(title)}</b>{''.join(legend)}</figcaption>"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)} by round">{"".join(parts)}</svg>'
        "</figure>"
    )


def strip(counted: Sequence[int], missed: Sequence[int], rounds: int) -> str:
    """An agent's rounds from left to right. Where several share a cell, a missed one shows."""
    cells = min(rounds, _STRIP_CELLS)
    paths = []
    for kind, numbers in (("counted", counted), ("missed", missed)):
        places = sorted({(number - 1) * cells // rounds for number in numbers})
        paths.append(f'<path class="{kind}" d="{"".join(f"M{place} 0h.85v1h-.85z" for place in places)}"/>')
    label = f"counted in {len(counted)} rounds, missed {len(missed)}"
    box = f'viewBox="0 0 {cells} 1" preserveAspectRatio="none"'
    return f'<svg class="strip" {box} role="img" aria-label="{label}">{"".join(paths)}</svg>'
