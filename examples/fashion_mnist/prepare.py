"""Deal Fashion-MNIST out at random into one folder for each device: OUT/pi-1, OUT/pi-2, ..."""

import argparse
import gzip
from pathlib import Path

import numpy as np


def read(source, prefix):
    """An IDX file is a header and then one byte for each value."""
    images = gzip.decompress((source / f"{prefix}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((source / f"{prefix}-labels-idx1-ubyte.gz").read_bytes())
    return np.frombuffer(images, np.uint8, offset=16).reshape(-1, 28, 28), np.frombuffer(labels, np.uint8, offset=8)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, metavar="OUT")
    parser.add_argument("--devices", type=int, default=4, help="default: 4")
    parser.add_argument("--source", type=Path, default=Path("/usr/share/datasets/fashion-mnist"), help="the IDX files")
    args = parser.parse_args()
    if not 1 <= args.devices <= 10_000:
        parser.error("--devices takes 1 to 10000")
    for split, prefix in (("train", "train"), ("test", "t10k")):
        try:
            images, labels = read(args.source, prefix)
        except FileNotFoundError as error:
            parser.error(f"there is no {error.filename}; install Debian's dataset-fashion-mnist, or give --source")
        order = np.random.default_rng(0).permutation(len(labels))
        for number, rows in enumerate(np.array_split(order, args.devices), start=1):
            folder = args.out / f"pi-{number}"
            folder.mkdir(parents=True, exist_ok=True)
            np.savez(folder / f"{split}.npz", images=images[rows], labels=labels[rows])


if __name__ == "__main__":
    main()
