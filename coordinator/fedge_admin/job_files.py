"""A job's folder on the author's machine, checked and made ready to send."""

import os
from dataclasses import dataclass
from pathlib import Path

from fedge import bundle
from fedge.blob import Blob
from fedge.errors import BadInput, FedgeError
from fedge.job import Job, parse_job
from fedge.settings.built_in import BUILT_IN
from fedge.text import suggest


@dataclass(frozen=True)
class JobFiles:
    job: Job
    bundle: Blob
    left_behind: list[str]
    # None without [model] weights, and for "job:NAME", which the coordinator resolves.
    weights: Path | None


def read_job(folder: Path) -> JobFiles:
    folder = folder.parent if folder.name == "job.toml" or (folder.suffix == ".py" and folder.is_file()) else folder
    if not (folder / "job.toml").is_file():
        raise BadInput(f"there is no job.toml in {folder}; `fedge new {folder}` writes one, with a task to edit")
    job = parse_job((folder / "job.toml").read_bytes())
    for name in job.method.files:
        if not (folder / name).is_file():
            raise BadInput(f"job.toml: method: there is no file {folder / name}")
    packed, left_behind = bundle.pack(folder, [*job.include, *job.method.files])
    contents = bundle.read(packed)
    job = job.with_files(contents)
    if job.task not in BUILT_IN:
        _check_code(job.task, contents)
    weights = _find_weights(job.model.weights, folder) if job.model.weights else None
    return JobFiles(job, packed, [name for name in left_behind if folder / name != weights], weights)


def _check_code(task: str, files: dict[str, bytes]) -> None:
    modules = {name.removesuffix(".py").removesuffix("/__init__").replace("/", ".") for name in files if ".py" in name}
    if (module := task.partition(":")[0]) not in modules:
        raise BadInput(f"job.toml: task: there is no module {module!r} in the job's folder; {suggest(module, modules)}")
    for name in (name for name in files if name.endswith(".py")):
        try:
            compile(files[name], name, "exec")
        except SyntaxError as error:
            raise BadInput(f"{name}:{error.lineno}: {error.msg}") from None


def _find_weights(source: str, folder: Path) -> Path | None:
    if source.startswith("job:"):
        return None
    if source.startswith("hf:"):
        return _download(source.removeprefix("hf:"))
    path = folder / source
    if not path.is_file():
        raise BadInput(f"job.toml: model.weights: there is no file {path}")
    with path.open("rb") as file:
        if file.read(9)[8:] != b"{":
            raise BadInput(
                f"job.toml: model.weights: {source} is not a safetensors file, and fedge never unpickles; "
                "convert it with safetensors.torch.save_model"
            )
    return path


def _download(repository: str) -> Path:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, "model.safetensors"))
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise FedgeError(f"cannot fetch model.safetensors of {repository} from Hugging Face: {cause}") from None
