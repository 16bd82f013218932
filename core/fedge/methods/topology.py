"""Who may gossip with whom, and the draw of a round's groups."""

import csv
import io
import math
import random
import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from fedge.errors import BadInput
from fedge.text import check_name, count

MAX_NODES = 1000
# A node's row: each peer's relative chance of being drawn.
Row = Callable[[str], Mapping[str, float]]


def in_order(agents: Iterable[str]) -> list[str]:
    """By name, with pi-2 before pi-10."""
    return sorted(agents, key=lambda name: (re.sub(r"\d+", lambda digits: digits[0].zfill(64), name), name))


def ring(nodes: Sequence[str]) -> Row:
    place = {node: index for index, node in enumerate(nodes)}
    return lambda node: {nodes[(place[node] + step) % len(nodes)]: 1 for step in (-1, 1)}


def complete(nodes: Sequence[str]) -> Row:
    everyone = dict.fromkeys(nodes, 1)
    return lambda _: everyone


SHAPES = {"ring": ring, "complete": complete}


def from_matrix(matrix: Sequence[Sequence[float]], roster: Sequence[str]) -> Row:
    rows = dict(zip(roster, matrix, strict=False))
    return lambda node: dict(zip(roster, rows.get(node, ()), strict=False))


def draw(row: Row, present: Sequence[str], size: int, most: int, chance: random.Random) -> list[list[str]]:
    """Up to `most` disjoint groups, each a random node and then its peers. One with too few free peers sits out."""
    free, groups = set(present), list[list[str]]()
    for node in chance.sample(present, len(present)):
        if node not in free or len(groups) == most:
            continue
        peers = {peer: weight for peer, weight in row(node).items() if weight and peer in free and peer != node}
        if len(peers) >= size - 1:
            groups.append(group := [node])
            while len(group) < size:
                group += chance.choices(list(peers), list(peers.values()))
                del peers[group[-1]]
            free.difference_update(group)
    return groups


def read_csv(data: bytes, source: str, peers: int) -> tuple[list[str], list[list[float]]]:
    """The agents' names, if there is a header, and the square matrix. Rows may start with their agent's name."""
    try:
        text = data.decode("utf-8-sig")
        delimiter = next((mark for mark in ";\t" if mark in text), ",")
        lines = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        rows = [[cell.strip() for cell in line] for line in lines if "".join(line).strip()]
    except (UnicodeDecodeError, csv.Error):
        raise BadInput(f"{source} is not UTF-8 CSV text") from None
    # Spreadsheets leave empty columns behind.
    used = {index for row in rows for index, cell in enumerate(row) if cell}
    rows = [[cell for index, cell in enumerate(row) if index in used] for row in rows]
    if not 2 <= len(rows) <= MAX_NODES + 1:
        raise BadInput(f"{source} needs a row for each agent, from 2 to {MAX_NODES} of them")
    names: list[str] = []
    if not all(re.fullmatch(r"[-+\d.,eE]+", cell) and re.search(r"\d", cell) for cell in rows[0]):
        names, rows = _named(rows[0], rows[1:], source)
    matrix = [_read_row(row, index, len(rows), peers, source) for index, row in enumerate(rows)]
    return [check_name(name) for name in names], matrix


def _named(header: list[str], rows: list[list[str]], source: str) -> tuple[list[str], list[list[str]]]:
    if not header[0] and len(header) != len(rows) + 1:
        found = f"{count(len(header) - 1, 'agent')} in its first line and {count(len(rows), 'row')} below"
        raise BadInput(f"{source} has {found}; it needs one row for each agent, and no totals or notes")
    names = header[-len(rows) :]
    if len(header) > len(rows) + 1 or len(set(names)) != len(rows):
        found = f"it has {len(header)} cells above {len(rows)} rows: {','.join(header)[:80]!r}"
        raise BadInput(f"{source}: the first line must name each agent once, with no title above it; {found}")
    if len(header) == len(rows):
        return names, rows
    labelled = {row[0]: row[1:] for row in rows}
    if missing := [name for name in names if name not in labelled]:
        raise BadInput(
            f"{source}: each agent needs one row that starts with its name, and {missing[0][:80]!r} has none"
        )
    return names, [labelled[name] for name in names]


def _read_row(cells: Sequence[str], index: int, size: int, peers: int, source: str) -> list[float]:
    try:
        row = [float(cell.replace(",", ".")) for cell in cells]
    except ValueError:
        row = []
    if len(row) != size or not all(0 <= value < math.inf for value in row) or sum(row) == math.inf:
        found = ",".join(cells)[:80]
        raise BadInput(f"{source}: row {index + 1} of the matrix must be {size} numbers, none negative, not {found!r}")
    if sum(value > 0 for column, value in enumerate(row) if column != index) < peers:
        raise BadInput(f"{source}: row {index + 1} of the matrix allows fewer than k - 1 = {peers} other agents")
    return row
