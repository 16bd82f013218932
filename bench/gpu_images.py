"""Images a second that ResNet-18 trains on: the task `images` as it comes, against a plain PyTorch loop.

Neither time includes decoding. The plain loop is torch's defaults: float32, channels first, and a DataLoader over
normalised tensors in pinned batches. Exits 1 if a GPU misses the target. `--device cpu` only tries the script.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from images import make_task, write_crops

TARGET = 2
# Images, their side, the batch, and timed epochs.
SIZES = {"cuda": (3072, 224, 128, 5), "cpu": (32, 32, 16, 2)}


def plain_epoch(task, data):
    model = task.model().to(task.device)
    pixels, labels = data.tensors
    images = model.prepare.cpu()(pixels).contiguous()
    loader = DataLoader(
        TensorDataset(images, labels), task.settings.batch_size, shuffle=True, pin_memory=task.device.type == "cuda"
    )
    network = model[1:]
    optimizer = torch.optim.SGD(network.parameters(), 0.01, momentum=task.settings.momentum)

    def epoch():
        for batch, targets in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(network(batch.to(task.device)), targets.to(task.device))
            loss.backward()
            optimizer.step()
        return loss.item()

    return epoch


def fedge_epoch(task, data):
    model = task.model().to(task.device)
    return lambda: task.train(model, data)["loss"]


def seconds(epoch, repeats):
    """The median, after one to warm up. An epoch ends by reading its loss, which waits for the GPU."""
    times = []
    for _ in range(1 + repeats):
        started = time.monotonic()
        if not 0 <= (loss := epoch()) < 100:
            sys.exit(f"error: the loss became {loss}")
        times.append(time.monotonic() - started)
    return statistics.median(times[1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=SIZES, default="cuda")
    device = parser.parse_args().device
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("error: torch sees no GPU; --device cpu tries the script without one")
    if device == "cpu":
        torch.set_num_threads(1)
    count, side, batch, repeats = SIZES[device]
    task = make_task({"model": "resnet18", "size": side}, device, batch_size=batch, momentum=0.9)
    with tempfile.TemporaryDirectory() as folder:
        write_crops(Path(folder), (side, side), "jpg", count)
        data = task.dataset(Path(folder), "train")
    ours, plain = (count / seconds(make(task, data), repeats) for make in (fedge_epoch, plain_epoch))
    rates = f"fedge {ours:.0f} and plain {plain:.0f} images a second, {ours / plain:.1f}x"
    if device == "cpu":
        print(f"CPU: {rates}; the target is for a GPU")
        return
    is_met, precision = ours >= TARGET * plain, "bfloat16" if task.settings.mixed_precision else "float32"
    print(f"{torch.cuda.get_device_name()}, {precision}: {rates}; {TARGET}x is {'met' if is_met else 'missed'}")
    sys.exit(not is_met)


if __name__ == "__main__":
    main()
