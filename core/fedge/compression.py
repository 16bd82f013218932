"""`[transfer]`: what each direction's quantiser is in a given round, and the device's half of it."""

from typing import TYPE_CHECKING, Any, BinaryIO, Literal

import numpy as np

from fedge.blob import Blob
from fedge.tensors import patch
from fedge.tensors.layout import Layout

if TYPE_CHECKING:
    from fedge.job import Job

# The name of the residual among the tensors that a device keeps.
RESIDUAL = "transfer/residual"
# In root mean squares of a tensor's change. What a step leaves out is sent in later rounds, so steps shrink in a
# job's last rounds, and stay smaller in a short job, or where a device is not in every round.
_LAST_STEPS = (0.5, 1.25, 2.0)
_STEP_FOR_EACH_ROUND = 1 / 8
_STEP_WHEN_SAMPLED = 1.0

# JSON, since it travels in an assignment's options.
Codec = dict[str, Any]


def codec_for(job: "Job", number: int, direction: Literal["up", "down"]) -> Codec | None:
    """None for exact. The daemon clips and masks whole updates."""
    if direction == "up" and job.privacy.is_on:
        return None
    match job.transfer.compression:
        case "auto" if job.method.coarsest_step:
            step = min(
                job.method.coarsest_step, _STEP_FOR_EACH_ROUND * job.rounds, *_LAST_STEPS[job.rounds - number :][:1]
            )
            is_sampled = job.agents.per_round is not None and direction == "up"
            return {"name": "nearest", "step": min(step, _STEP_WHEN_SAMPLED) if is_sampled else step}
        case "float16":
            return {"name": "float16"}
        case "fedpaq" if direction == "up":
            return {"name": "stochastic", "bits": job.transfer.bits or 8}
    return None


def quantiser(codec: Codec, seed: int = 0) -> patch.Quantiser:
    if codec["name"] == "stochastic":
        return patch.stochastic(codec["bits"], np.random.default_rng(seed))
    return patch.nearest(codec["step"]) if codec["name"] == "nearest" else patch.half_precision


def feeds_back(codec: Codec) -> bool:
    """The others are unbiased, or nearly exact, by themselves."""
    return bool(codec["name"] == "nearest")


def write_update(
    codec: Codec, seed: int, layout: Layout, before: bytes, after: bytes, residual: bytes, file: BinaryIO
) -> bytearray:
    """Write the patch from `before` to `after`, and return the residual to keep, which may be empty."""
    carried = _unnamed(residual) if len(residual) == patch.residual_bytes(layout) and residual else None
    left = bytearray()
    for encoded in patch.encode(layout, _unnamed(before), _unnamed(after), quantiser(codec, seed), carried):
        file.write(encoded.record)
        left += encoded.residual.tobytes() if feeds_back(codec) else b""
    return left


def write_patched(model: bytes, patches: bytes, file: BinaryIO) -> None:
    file.writelines(patch.apply(Layout.read(_unnamed(model)), _unnamed(model), _unnamed(patches)))


def _unnamed(data: bytes) -> Blob:
    return Blob("", len(data), data)
