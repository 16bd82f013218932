"""Deals out UCI's HAPT recordings by person: python prepare.py RawData OUT"""

import sys
from pathlib import Path

import numpy as np

TEST_PEOPLE = {2, 4, 9, 10, 12, 13, 18, 20, 24}
ACTIVITIES = ["walking", "upstairs", "downstairs", "sitting", "standing", "lying", *["transition"] * 6]
SITES = 3

raw, out = map(Path, sys.argv[1:])
ranges = np.loadtxt(raw / "labels.txt", int)
for experiment, person in np.unique(ranges[:, :2], axis=0):
    name = f"exp{experiment:02}_user{person:02}"
    folder = out / f"site-{person % SITES + 1}" / ("test" if person in TEST_PEOPLE else "train") / name
    folder.mkdir(parents=True, exist_ok=True)
    for sensor in ("acc", "gyro"):
        np.save(folder / sensor, np.loadtxt(raw / f"{sensor}_{name}.txt", np.float32))
    # HAPT counts samples from 1.
    rows = [f"{a - 1},{b - 1},{ACTIVITIES[activity - 1]}\n" for e, _, activity, a, b in ranges if e == experiment]
    (folder / "labels.csv").write_text("start,end,label\n" + "".join(rows))
