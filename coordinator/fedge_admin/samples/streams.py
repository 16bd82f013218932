from pathlib import Path

import numpy as np

_STATES = ("idle", "running", "worn")
_STRETCH, _UNLABELLED = 400, 20


def write_sample(folder: Path) -> None:
    """A made-up machine: its sound tells whether it is worn, and its motion whether it runs."""
    random = np.random.default_rng(0)
    for name in ("train/monday", "train/tuesday", "test/friday"):
        (recording := folder / name).mkdir(parents=True, exist_ok=True)
        states = random.permutation(np.arange(12) % len(_STATES))
        state = states.repeat(_STRETCH)
        sound = np.sin(np.arange(len(state)) * np.where(state == 2, 0.9, 0.3)) + random.normal(0, 0.3, len(state))
        motion = (state[::4, None] > 0) + random.normal(0, 0.3, (len(state) // 4, 3))
        np.savetxt(recording / "sound.csv", sound, "%.3f")
        np.savetxt(recording / "motion.csv", motion, "%.3f", ",", header="x,y,z", comments="")
        ranges = [f"{n * _STRETCH + _UNLABELLED},{(n + 1) * _STRETCH - 1},{_STATES[s]}" for n, s in enumerate(states)]
        (recording / "labels.csv").write_text("\n".join(["start,end,label", *ranges, ""]))
