"""Runs `fedge demo` on a terminal, and draws what stays on the screen as demo.svg, for the README."""

import os
import pty
import re
import subprocess
import sys
import tempfile
import textwrap
from contextlib import suppress
from html import escape
from pathlib import Path

COLUMNS, WIDTH, HEIGHT, MARGIN = 98, 8.4, 18, 18
BRAILLE = "[\u2800-\u28ff]"
# The column and row of each bit of a braille character.
DOTS = ((0, 0), (0, 1), (0, 2), (1, 0), (1, 1), (1, 2), (0, 3), (1, 3))


def record():
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": str(COLUMNS), "LINES": "50"}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "fedge_admin", "demo"]
        demo = subprocess.Popen(command, cwd=folder, env=environment, stdin=theirs, stdout=theirs, stderr=theirs)
        os.close(theirs)
        output = b""
        # Reading fails once the last process has closed the terminal.
        with suppress(OSError):
            while chunk := os.read(ours, 65536):
                output += chunk
        if demo.wait():
            sys.exit(output.decode())
    return output.decode()


def screen(output):
    """The live views redraw themselves by erasing lines and moving up."""
    lines = [""]
    for piece in re.split(r"(\n|\x1b\[[\d;?]*[A-Za-z])", output.replace("\r", "")):
        if piece == "\n":
            lines.append("")
        elif piece == "\x1b[1A":
            lines.pop()
        elif piece == "\x1b[2K":
            lines[-1] = ""
        elif not piece.startswith("\x1b"):
            lines[-1] += piece
    return [part for line in "\n".join(lines).rstrip().splitlines() for part in textwrap.wrap(line, COLUMNS) or [""]]


def draw(lines):
    """Dots are drawn and each run of words is pinned to its columns, so that the reader's fonts change nothing."""
    shapes, dots = [], []
    for row, line in enumerate(lines):
        top = MARGIN + row * HEIGHT
        for words in re.finditer(r"\S+( \S+)*", re.sub(BRAILLE, " ", line)):
            place = f'x="{MARGIN + words.start() * WIDTH:.1f}" y="{top + 13}" textLength="{len(words[0]) * WIDTH:.1f}"'
            shapes.append(f"<text {place}>{escape(words[0], quote=False)}</text>")
        for cell in re.finditer(BRAILLE, line):
            dots += [
                f"M{MARGIN + (cell.start() + x / 2 + 0.25) * WIDTH:.1f} {top + (y + 0.5) * HEIGHT / 4:.1f}h0"
                for bit, (x, y) in enumerate(DOTS)
                if ord(cell[0]) >> bit & 1
            ]
    width, height = round(max(map(len, lines)) * WIDTH) + 2 * MARGIN, len(lines) * HEIGHT + 2 * MARGIN
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
            ' font-family="ui-monospace, Menlo, Consolas, monospace" font-size="14" fill="#dde3ea">',
            '<rect width="100%" height="100%" rx="8" fill="#161b22"/>',
            *shapes,
            f'<path d="{"".join(dots)}" stroke="#58c4dc" stroke-width="3" stroke-linecap="round"/>',
            "</svg>\n",
        ]
    )


if __name__ == "__main__":
    Path(__file__).with_name("demo.svg").write_text(draw(["$ fedge demo", *screen(record())]))
