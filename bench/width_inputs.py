"""Made-up inputs for width.py. Each writer fills a new folder, and returns the `[params]` that read it."""

import json
import sqlite3
from contextlib import closing

import numpy as np
from PIL import Image

from fedge_admin.samples import reid

random = np.random.default_rng(0)


def numbers(folder, rows, columns=23):
    values = random.normal(size=(rows, columns))
    return _table(folder, values, "%.4f", values[:, 0] * values[:, 1] > values[:, 2])


def wide(folder, columns):
    return numbers(folder, 1500, columns)


def categories(folder, rows, columns=12):
    """Each column has twice as many values as the one before, up to 256."""
    values = random.integers(0, np.minimum(2 ** np.arange(1, columns + 1), 256), (rows, columns))
    return _table(folder, values, "v%d", (values[:, 3] % 3 == 0) ^ (values[:, 6] % 2 == 0))


def _table(folder, values, form, labels):
    header = ",".join([*(f"c{number}" for number in range(values.shape[1])), "y"])
    forms = [form] * values.shape[1] + ["%d"]
    np.savetxt(folder / "train.csv", np.column_stack([values, labels]), forms, ",", header=header, comments="")
    return {"label": "y", "holdout": 0.2}


def images(folder, count):
    for number in range(count):
        (path := folder / "abc"[number % 3] / f"{number}.jpg").parent.mkdir(exist_ok=True)
        Image.fromarray(random.integers(0, 256, (9, 12, 3), np.uint8)).resize((200, 150)).save(path)
    return {"size": 32, "holdout": 0.2}


def people(folder, count):
    reid.write_sample(folder, count)
    return {"model": "cnn", "size": [32, 16], "pad": 2}


def recordings(folder, rows):
    for name in ("train/a", "train/b", "test/c"):
        (recording := folder / name).mkdir(parents=True)
        np.savetxt(recording / "motion.csv", random.normal(size=(rows, 3)), "%.3f", ",")
        ranges = [f"{start},{start + 499},{'ab'[start // 500 % 2]}\n" for start in range(0, rows, 500)]
        (recording / "labels.csv").write_text("".join(["start,end,label\n", *ranges]))
    return {"inputs": ["motion"], "label": "labels", "window": 64}


def lengthen(database, job, rounds, agents=20):
    """Make a completed job's last round the last of `rounds`. The others are copies of it, as from more agents."""
    with closing(sqlite3.connect(database, timeout=30)) as connection, connection:
        newest = "SELECT round, committed, record, memo FROM rounds WHERE job = ? ORDER BY round DESC"
        last, committed, text, memo = connection.execute(newest, [job]).fetchone()
        record, names = json.loads(text), [f"site-{number}" for number in range(agents)]
        record |= {"agents": names, "sites": dict.fromkeys(names, next(iter(record["sites"].values())))}
        rows = ((job, n, committed, json.dumps(record | {"round": n}), memo) for n in range(last, rounds + 1))
        connection.executemany("REPLACE INTO rounds VALUES (?, ?, ?, ?, ?)", rows)
        connection.execute("UPDATE blobs SET version = ? WHERE owner = ? AND version = ?", [rounds, job, last])
        connection.execute("UPDATE jobs SET settings = json_set(settings, '$.rounds', ?) WHERE id = ?", [rounds, job])
