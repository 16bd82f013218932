"""Lay PKU-Reid out as three sites: python prepare.py SOURCE OUT [--swap]

SOURCE holds, at any depth, PERSON/CAMERA_ORIENTATION.png. Every second person is held out, and each site is scored on
all of those, camera 1 against camera 2. The rest are dealt out to train on. --swap exchanges the two halves.
"""

import shutil
import sys
from pathlib import Path

SITES = ("a", "b", "c")


def prepare(source: Path, out: Path, swap: bool = False) -> None:
    people = sorted({path.parent for path in source.rglob("0[12]_?.png")}, key=lambda folder: folder.name)
    for number, site in enumerate(SITES):
        for person in people[swap::2][number :: len(SITES)]:
            shutil.copytree(person, out / site / "train" / person.name)
        for person in people[not swap :: 2]:
            for part, other_camera in (("query", "02_*"), ("gallery", "01_*")):
                shutil.copytree(person, out / site / part / person.name, ignore=shutil.ignore_patterns(other_camera))


if __name__ == "__main__":
    prepare(Path(sys.argv[1]), Path(sys.argv[2]), "--swap" in sys.argv[3:])
