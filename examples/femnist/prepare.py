"""Turn LEAF's FEMNIST JSON files into one folder for each writer, with a fifth of the writer's images held out."""

import argparse
import json
from pathlib import Path

import numpy as np


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, metavar="SOURCE", help="a folder of LEAF's JSON files")
    parser.add_argument("out", type=Path, metavar="OUT")
    args = parser.parse_args()
    if not (files := sorted(args.source.glob("*.json"))):
        parser.error(f"there are no JSON files in {args.source}")
    random = np.random.default_rng(0)
    for file in files:
        for writer, samples in json.loads(file.read_bytes())["user_data"].items():
            # LEAF's background is 1, and its ink 0.
            images = np.rint(255 * (1 - np.reshape(samples["x"], (-1, 28, 28)))).astype(np.uint8)
            labels, folder = np.array(samples["y"]), args.out / Path(writer).name
            test, train = np.split(random.permutation(len(labels)), [len(labels) // 5])
            folder.mkdir(parents=True, exist_ok=True)
            for split, rows in (("train", train), ("test", test)):
                np.savez(folder / f"{split}.npz", images=images[rows], labels=labels[rows])


if __name__ == "__main__":
    main()
