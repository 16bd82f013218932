"""`fedge model export`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from fedge import text
from fedge.command import AsJson
from fedge.errors import BadInput
from fedge.serving.external import unpack
from fedge_admin.commands.remote import JobName, connect
from fedge_admin.output import cell, emit
from fedge_admin.profile import ProfileOption

_FORMATS_BY_ENDING = {".safetensors": "safetensors", ".json": "xgboost"}


def export(
    job: JobName,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE")],
    file_format: Annotated[
        str | None,
        typer.Option("--format", metavar="onnx|safetensors|xgboost", help="Default: by FILE's ending, else onnx."),
    ] = None,
    which_round: Annotated[
        str, typer.Option("--round", metavar="N|best|last", help="Default: best if the job names a metric, else last.")
    ] = "",
    as_json: AsJson = False,
    _: ProfileOption = None,
) -> None:
    """Write a job's model to a file. An ONNX file is first checked against the trained model."""
    if output.is_dir() or not output.parent.is_dir():
        raise BadInput(f"cannot write {output}: give a file's name in a folder that exists")
    file_format = (file_format or _FORMATS_BY_ENDING.get(output.suffix.lower(), "onnx")).lower()
    about = connect().export(job, file_format, which_round.lower(), output)
    about["files"] = [str(path) for path in unpack(output, output)]
    emit(about, as_json, _describe_export)


def _describe_export(about: dict[str, Any]) -> str:
    difference = about.get("largest_difference")
    checked = "" if difference is None else f"\nonnxruntime agrees with the trained model to within {difference:.1e}."
    metrics = f" ({cell(about['metrics'])})" if about["metrics"] else ""
    which = f"round {about['round']} of {about['name']}{metrics}"
    return f"Wrote {' and '.join(about['files'])}, {text.size(about['bytes'])}: {which}.{checked}"
