"""`fedge-agent predict`. The daemon imports this file too, so all that is heavy waits until the command runs."""

import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedge.command import AsJson, StateDir
from fedge.errors import BadInput
from fedge.text import listing, printable

if TYPE_CHECKING:
    from fedge.serving.onnx_model import OnnxModel

_VALUES_SHOWN = 10


def predict(
    name: Annotated[str, typer.Argument(metavar="NAME", help="A model on this device, or an exported .onnx file.")],
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Images or their folders, tables, or arrays.")],
    top: Annotated[int, typer.Option(metavar="N", min=1, help="How many classes to score.")] = 3,
    state_dir: StateDir = None,
    as_json: AsJson = False,
) -> None:
    """Print a model's labels and scores for these files. Exits 2 if any cannot be read."""
    from fedge.serving.answers import answers
    from fedge.serving.samples import read_samples

    model, predictions, errors = _open(name, state_dir), [], []
    for path in [each for file in files for each in _expanded(model, file)]:
        try:
            for samples in read_samples(model, path):
                for answer in answers(model, samples, top):
                    if as_json:
                        predictions.append(answer)
                    else:
                        print(printable(_line(answer)))
        except (BadInput, FileNotFoundError, PermissionError) as error:
            problem = f"{path}: {error.strerror}" if isinstance(error, OSError) else str(error)
            errors.append({"file": str(path), "error": problem})
            print(f"error: {printable(problem)}", file=sys.stderr)
    if as_json:
        number = model.metadata.get("fedge.round", "")
        about = {"model": name, "job": model.metadata.get("fedge.job"), "round": int(number) if number else None}
        print(json.dumps({**about, "predictions": predictions, "errors": errors}))
    raise typer.Exit(BadInput.exit_status if errors else 0)


def _open(name: str, state_dir: Path | None) -> "OnnxModel":
    from fedge.serving.onnx_model import OnnxModel
    from fedge.serving.predictor import Predictor

    if name.lower().endswith(".onnx") and (Path(name).exists() or "/" in name):
        return OnnxModel(Path(name).resolve(strict=True))
    return Predictor(name, state_dir or os.environ.get("STATE_DIRECTORY", "").partition(":")[0]).current()


def _expanded(model: "OnnxModel", path: Path) -> Iterator[Path]:
    from fedge.data.images.files import images_in
    from fedge.serving.samples import image_size

    if not path.is_dir():
        yield path
    elif not image_size(model):
        raise BadInput(f"{path} is a folder, and only a model of images takes one; name the files in it")
    elif not (images := list(images_in(path))):
        raise BadInput(f"there are no images in {path}")
    else:
        yield from images


def _line(answer: dict[str, Any]) -> str:
    place = ":".join(str(answer[key]) for key in ("file", "line", "row") if key in answer)
    if "scores" in answer:
        said = [f"{label} {score:.3f}" for label, score in answer["scores"].items()]
    elif "value" in answer:
        said = [_values(answer["value"], 7)]
    else:
        said = [f"largest at {answer['largest']}"] if "largest" in answer else []
        said += [f"{name} {_values(values, 4)}" for name, values in answer["outputs"].items()]
    return "  ".join([place, *said]).replace("\n", "\\n")


def _values(values: Any, digits: int) -> str:
    if isinstance(values, list):
        return f"[{listing((_values(value, digits) for value in values), _VALUES_SHOWN)}]"
    return f"{values:.{digits}g}" if isinstance(values, float) else "NaN" if values is None else str(values)
