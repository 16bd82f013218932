"""Images a second that the small CNN trains on: the task `images`, against a plain Pillow and DataLoader loop.

Both train the same network with the same padding, crop and flip, on one thread. The time includes fedge's decoding.
"""

import argparse
import random
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from sklearn.datasets import load_sample_images
from torch import nn
from torch.utils.data import DataLoader, Dataset

from fedge.settings.job import Train
from fedge.tasks.images.task import Images

TARGET, PAD, CLASSES = 2, 4, "abcd"
# The files' width and height, their format, how many there are, and the size that they are trained at.
CASES = {"photographs": ((500, 375), "jpg", 256, 64), "thumbnails": ((32, 32), "png", 1024, 32)}


class Plain(Dataset):
    def __init__(self, folder, size):
        self.paths, self.size = sorted(folder.glob("*/*")), size
        self.mean, self.deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, row):
        image = Image.open(self.paths[row]).convert("RGB").resize((self.size,) * 2, Image.Resampling.BILINEAR)
        left, top = random.randint(0, 2 * PAD), random.randint(0, 2 * PAD)
        image = ImageOps.expand(image, PAD).crop((left, top, left + self.size, top + self.size))
        pixels = torch.from_numpy(np.array(ImageOps.mirror(image) if random.random() < 0.5 else image))
        return (pixels.permute(2, 0, 1) / 255 - self.mean) / self.deviation, CLASSES.index(self.paths[row].parent.name)


def make_task(params, device="cpu", **train):
    task = Images.__new__(Images)
    task.params, task.schema = params, {"classes": CLASSES}
    task.settings, task.device, task.progress = Train(**train), torch.device(device), lambda *_: None
    task.__init__()
    return task


def with_fedge(folder, size, epochs):
    task = make_task({"size": size, "pad": PAD, "flip": True})
    model, data = task.model(), task.dataset(folder, "train")
    for _ in range(epochs):
        task.train(model, data)


def plainly(folder, size, epochs):
    model, loader = make_task({"size": size}).model()[1:], DataLoader(Plain(folder, size), 32, shuffle=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(epochs):
        for images, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()


def write_crops(folder, shape, suffix, count):
    photographs = [Image.fromarray(pixels) for pixels in load_sample_images().images]
    for number in range(count):
        (path := folder / CLASSES[number % 4] / f"{number}.{suffix}").parent.mkdir(exist_ok=True)
        left, top = random.randrange(140), random.randrange(50)
        photographs[number % 2].crop((left, top, left + 500, top + 375)).resize(shape).save(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    epochs = parser.parse_args().epochs
    torch.set_num_threads(1)
    random.seed(0)
    for name, (shape, suffix, count, size) in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            write_crops(Path(folder), shape, suffix, count)
            rates = []
            for train in (with_fedge, plainly):
                train(Path(folder), size, 1)
                started = time.process_time()
                train(Path(folder), size, epochs)
                rates.append(count * epochs / (time.process_time() - started))
        ratio = rates[0] / rates[1]
        verdict = f"{ratio:.1f}x; {TARGET}x is {'met' if ratio >= TARGET else 'missed'}"
        print(f"{name}: fedge {rates[0]:.0f} and plain {rates[1]:.0f} images a CPU second ({verdict})")


if __name__ == "__main__":
    main()
