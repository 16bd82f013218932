"""A job's metrics over its rounds, and their plot in a terminal."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from fedge_admin.output import cell

Point = tuple[int, float]
_COLUMNS, _ROWS, _LABEL = 28, 5, 9
# A braille character has two columns of four dots. These are their bits, from the top.
_DOTS = ((0x01, 0x02, 0x04, 0x40), (0x08, 0x10, 0x20, 0x80))
_PREFERRED = ("auc", "accuracy", "rmse", "loss")


def series(records: Sequence[Mapping[str, Any]], name: str) -> list[Point]:
    return [(record["round"], value) for record in records if (value := record["metrics"].get(name)) is not None]


def thinned(points: Sequence[Point], most: int) -> list[Point]:
    """About `most` points. Each stretch keeps its lowest and its highest, so that no spike is lost."""
    width = -(-2 * len(points) // most) or 1
    stretches = (points[start : start + width] for start in range(0, len(points), width))
    extremes = {pick(stretch, key=lambda point: point[1]) for stretch in stretches for pick in (min, max)}
    return sorted(extremes.union(points[:1], points[-1:]))


def share(value: float, low: float, high: float) -> float:
    """Where `value` lies from `low` (0) to `high` (1). Halved first, so that no difference overflows."""
    span = high / 2 - low / 2
    return (value / 2 - low / 2) / span if span else 0.5


def plot_job(job: Mapping[str, Any]) -> str:
    """The training loss beside the job's metric, in 80 columns. Empty until there are two points."""
    records = job["rounds"]
    scores = (name for name in (job.get("metric"), *_PREFERRED) if name and name != "train_loss")
    names = ["train_loss", next((name for name in scores if series(records, name)), "")]
    plots = [_plot(name, points) for name in names if len(points := series(records, name)) > 1]
    return "\n".join("  ".join(lines).rstrip() for lines in zip(*plots, strict=True))


def _plot(name: str, points: list[Point]) -> list[str]:
    points = thinned(points, 8 * _COLUMNS)
    first, last, low, high = points[0][0], points[-1][0], min(v for _, v in points), max(v for _, v in points)
    dots = [
        (share(n, first, last) * (2 * _COLUMNS - 1), (1 - share(v, low, high)) * (4 * _ROWS - 1)) for n, v in points
    ]
    grid = [[0x2800] * _COLUMNS for _ in range(_ROWS)]
    for (x0, y0), (x1, y1) in pairwise(dots):
        steps = int(max(x1 - x0, abs(y1 - y0))) + 1
        for step in range(steps + 1):
            x, y = round(x0 + (x1 - x0) * step / steps), round(y0 + (y1 - y0) * step / steps)
            grid[y // 4][x // 2] |= _DOTS[x % 2][y % 4]
    labels = [cell(high), *[""] * (_ROWS - 2), cell(low)]
    lines = [
        f"{'':>{_LABEL}} {cell(name)[:_COLUMNS]}",
        *(f"{label:>{_LABEL}}│{''.join(map(chr, row))}" for label, row in zip(labels, grid, strict=True)),
        f"{'round':>{_LABEL}} {first}{last:>{_COLUMNS - len(str(first))}}",
    ]
    return [line.ljust(_LABEL + 1 + _COLUMNS) for line in lines]
