"""int8 against float for a pretrained ResNet-18, and what fedge.Predictor adds to a bare onnxruntime call.

The ResNet is the task `images`' own, with a head fitted to Fashion-MNIST at 224 x 224. It is made int8 as by
`fedge model export --int8`, with and without `--dataset`, and then scored on test images that neither has seen.
"""

import argparse
import gzip
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import safetensors.torch
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from sklearn.linear_model import LogisticRegression

import fedge
from fedge.pytorch.onnx_export import export_onnx
from fedge.serving.int8 import make_int8
from fedge.serving.onnx_model import OnnxModel
from fedge.serving.samples import read_images
from fedge.settings.job import Train
from fedge.tasks.images.task import Images
from targets import at_least, at_most

CLASSES = list("0123456789")


def write_images(source, prefix, rows, folder):
    """The files, and their labels."""
    images, labels = (
        np.frombuffer(gzip.decompress((source / f"{prefix}-{name}-ubyte.gz").read_bytes()), np.uint8, offset=header)
        for name, header in (("images-idx3", 16), ("labels-idx1", 8))
    )
    paths = [folder / str(labels[row]) / f"{row}.png" for row in rows]
    for row, path in zip(rows, paths, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(images.reshape(-1, 28, 28)[row]).save(path)
    return paths, labels[rows]


def make_task(**params):
    task = Images.__new__(Images)
    task.params, task.schema = params, {"classes": CLASSES}
    task.settings, task.device = Train(), torch.device("cpu")
    task.__init__()
    return task


def export(task, model, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        export_onnx(model, task.example_input(), {}, task.export_metadata(), file)
    return path


@torch.no_grad()
def fitted_resnet(folder):
    task = make_task(model="resnet18")
    model, images = task.model().eval(), task.dataset(folder, "train")
    weights = safetensors.torch.load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    assert model.load_state_dict(weights, strict=False).missing_keys == ["head.weight", "head.bias"]
    pixels, labels = map(torch.stack, zip(*images, strict=True))
    head = LogisticRegression(max_iter=1000).fit(torch.cat([model[:-1](each) for each in pixels.split(16)]), labels)
    model.head.load_state_dict({"weight": torch.tensor(head.coef_), "bias": torch.tensor(head.intercept_)})
    return export(task, model, folder / "float.onnx")


def accuracy(path, files, labels):
    model = OnnxModel(path, cuda=False)
    answers = [model.run(each.feed)["output"].argmax(1) for each in read_images(model, files)]
    return 100 * np.mean(np.concatenate(answers) == labels)


def seconds_each(calls, repeats, turns):
    """The median CPU time of each call, taken in turns."""
    times = [[] for _ in calls]
    for _ in range(turns):
        for call, own in zip(calls, times, strict=True):
            started = time.thread_time()
            for _ in range(repeats):
                call()
            own.append((time.thread_time() - started) / repeats)
    return list(map(statistics.median, times))


def bare_call(path, pixels):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, {"input": pixels})[0]


def overhead(folder):
    task, pixels = make_task(size=32), np.zeros((1, 32, 32, 3), np.uint8)
    path = export(task, task.model(), folder / "models" / "small" / "1" / "model.onnx")
    (folder / "models" / "small" / "current.onnx").symlink_to(path)
    predictor = fedge.Predictor("small", folder, cuda=False, threads=1)
    bare, ours = seconds_each([bare_call(path, pixels), lambda: predictor.predict(pixels)], 200, 50)
    print(f"small CNN, one 32 x 32 image: onnxruntime {1e6 * bare:.1f} us, Predictor {1e6 * ours:.1f} us")
    return [at_most("must", "Predictor's overhead", 100 * (ours / bare - 1), 10, "%")]


def int8(folder, source, samples):
    write_images(source, "train", range(samples), folder / "train")
    write_images(source, "train", range(samples, samples + samples // 2), folder / "test")
    files, labels = write_images(source, "t10k", range(samples), folder / ".unseen")
    paths = {"float": fitted_resnet(folder), "--int8": folder / "a.onnx", "--int8 --dataset": folder / "b.onnx"}
    for name, dataset in (("--int8", None), ("--int8 --dataset", folder)):
        # No loss is refused here, so that a miss is measured too.
        print(f"{name}: {make_int8(paths['float'], paths[name], dataset, max_loss=100)}")
    pixels = next(read_images(OnnxModel(paths["float"]), files[:1])).feed["input"]
    models = [OnnxModel(path, cuda=False, threads=1) for path in paths.values()]
    times = seconds_each([partial(model.run, {"input": pixels}) for model in models], 2, 20)
    sizes, scores = [path.stat().st_size for path in paths.values()], []
    for (name, path), size, seconds in zip(paths.items(), sizes, times, strict=True):
        scores.append(accuracy(path, files, labels))
        print(f"{name}: {size / 2**20:.1f} MiB, {1000 * seconds:.2f} ms an image on one core, {scores[-1]:.2f}% right")
    return [
        at_least("must", "int8, smaller", sizes[0] / sizes[2], 3.8, "x"),
        at_least("must", "int8, faster", times[0] / times[2], 2, "x"),
        at_most("must", "int8, accuracy lost", scores[0] - scores[2], 1, " points"),
        at_most("must", "int8 without data, accuracy lost", scores[0] - scores[1], 1, " points"),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=3000, help="to fit the head on, and as many to score on")
    parser.add_argument("--source", type=Path, default=Path("/usr/share/datasets/fashion-mnist"), help="the IDX files")
    parser.add_argument("--only", choices=["overhead", "int8"])
    args = parser.parse_args()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as name:
        verdicts = overhead(Path(name)) if args.only != "int8" else []
        verdicts += int8(Path(name), args.source, args.samples) if args.only != "overhead" else []
    for verdict in verdicts:
        print(f"{verdict.target}: {verdict.measured} ({verdict.outcome})")
    sys.exit(any(verdict.outcome == "missed" for verdict in verdicts))


if __name__ == "__main__":
    main()
