"""`fedge model export`."""

import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from fedge import text
from fedge.command import AsJson, parse_datasets
from fedge.errors import BadInput
from fedge.onnx_files.external import MODEL_NAME, unpack
from fedge_admin.commands.local import clean_up_when_ended
from fedge_admin.commands.remote import JobName, connect
from fedge_admin.output import cell, emit, note
from fedge_admin.profile import ProfileOption

_FORMATS_BY_ENDING = {".safetensors": "safetensors", ".json": "xgboost"}
_PICKLE_ENDINGS = (".pt", ".pth", ".ckpt", ".pkl")
_MAX_LOSS = 1.0


def export(
    job: JobName,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="Such as model.onnx.")],
    file_format: Annotated[
        str | None,
        typer.Option("--format", metavar="onnx|safetensors|xgboost", help="Default: by FILE's ending, else onnx."),
    ] = None,
    which_round: Annotated[
        str, typer.Option("--round", metavar="N|best|last", help="Default: best if the job names a metric, else last.")
    ] = "",
    int8: Annotated[bool, typer.Option("--int8", help="A quarter of the size and, with --dataset, faster.")] = False,
    dataset: Annotated[
        list[str] | None, typer.Option(metavar="NAME=PATH", help="Data on this machine to calibrate and score int8 on.")
    ] = None,
    max_loss: Annotated[
        float | None, typer.Option(metavar="POINTS", min=0, help="How much worse int8 may be. Default: 1.")
    ] = None,
    as_json: AsJson = False,
    _: ProfileOption = None,
) -> None:
    """Write a job's model to a file. An ONNX file is first checked against the trained model."""
    if output.is_dir() or not output.parent.is_dir():
        raise BadInput(f"cannot write {output}: give a file's name in a folder that exists")
    if not file_format and output.suffix.lower() in _PICKLE_ENDINGS:
        raise BadInput(
            f"fedge writes no pickles; for PyTorch use -o {output.with_suffix('.safetensors')}, "
            "which safetensors.torch.load_model reads"
        )
    file_format = (file_format or _FORMATS_BY_ENDING.get(output.suffix.lower(), "onnx")).lower()
    if int8 and file_format != "onnx":
        raise BadInput(f"--int8 makes an ONNX file, not {file_format}")
    if not int8 and (dataset or max_loss is not None):
        raise BadInput("--dataset and --max-loss go with --int8")
    if len(paths := list(parse_datasets(dataset).values())) > 1:
        raise BadInput("a job has one dataset; give --dataset once")
    clean_up_when_ended()
    # Beside the output, which is then replaced by a rename, and only if all went well.
    with tempfile.TemporaryDirectory(prefix=".fedge-export-", dir=output.parent) as folder:
        made = Path(folder, MODEL_NAME)
        about = connect().export(job, file_format, which_round.lower(), made)
        if int8:
            made, about["int8"] = _as_int8(made, next(iter(paths), None), _MAX_LOSS if max_loss is None else max_loss)
        files = unpack(made, output)
    about |= {"file": str(output), "files": list(map(str, files)), "bytes": sum(file.stat().st_size for file in files)}
    emit(about, as_json, _describe_export)


def _as_int8(export: Path, dataset: Path | None, max_loss: float) -> tuple[Path, dict[str, Any]]:
    from fedge.serving.int8 import make_int8

    note(f"calibrating and scoring on {dataset}" if dataset else "rounding the weights")
    float_bytes, target = export.stat().st_size, export.with_name("int8.onnx")
    verdict = make_int8(unpack(export, export)[0], target, dataset, max_loss)
    return target, asdict(verdict) | {"float_bytes": float_bytes}


def _describe_export(about: dict[str, Any]) -> str:
    metrics = f" ({cell(about['metrics'])})" if about["metrics"] else ""
    which = f"round {about['round']} of {about['name']}{metrics}"
    lines = [f"Wrote {' and '.join(about['files'])}, {text.size(about['bytes'])}: {which}."]
    if "int8" in about:
        lines += _describe_int8(about["int8"], about["int8"]["float_bytes"] / about["bytes"])
    elif "largest_difference" in about:
        lines.append(f"onnxruntime agrees with the trained model to within {about['largest_difference']:.1e}.")
    return "\n".join(lines)


def _describe_int8(verdict: dict[str, Any], smaller: float) -> list[str]:
    if verdict["speedup"]:
        gain = f"As {verdict['way']} int8 it is {smaller:.1f}x smaller, and here {verdict['speedup']:.1f}x faster."
    else:
        gain = f"Only its weights are int8: it is {smaller:.1f}x smaller, and as fast as before."
    loss = f"{abs(verdict['loss']):.2f} points {'better' if verdict['loss'] < 0 else 'worse'} in {verdict['measure']}"
    if verdict["samples"]:
        scored = f"On {verdict['samples']} samples it is {loss} than the float model."
        return [gain, scored, *(f"Passed over: {reason}." for reason in verdict["passed_over"])]
    return [
        gain,
        f"On made-up inputs it is {loss}. For a real score, and for speed, add --dataset NAME=PATH.",
    ]
