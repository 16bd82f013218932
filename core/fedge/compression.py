"""`[transfer]`: what each direction's quantiser is in a given round, and the device's half of it."""

import math
from collections.abc import Iterator
from typing import Any, BinaryIO, Literal

import numpy as np

from fedge.blob import Blob
from fedge.methods.base import Method
from fedge.settings.job import JobSettings
from fedge.tensors import patch
from fedge.tensors.layout import DTYPES, Array, Layout, Slice
from fedge.tensors.vector import is_trained

# Steps are in root mean squares of a tensor's change. What one leaves out is sent in later rounds, so they shrink in
# a job's last rounds, and stay smaller in a short job, or where a device is not in every round.
_LAST_SHARES = (1 / 6, 5 / 12, 2 / 3)
_STEP_FOR_EACH_ROUND = 1 / 8
_STEP_WHEN_SAMPLED = 1.0
_COARSEST_STEP = 3.0
# A method that always takes so fine a step leaves little out at the end.
_FINE_STEP = 1 / 4
# Two degrees of fineness halve a step. At the last, it is about an eighth. At the safe one it is about 1, which is
# too fine for errors to grow.
_FINEST, _SAFE_FINENESS = 9, 3
# Shares of what was left out that come back in the next change. A network's first rounds reach about a quarter.
_FAINT_ECHO, _STRONG_ECHO = 0.1, 0.35

# JSON, since it travels in an assignment's options.
Codec = dict[str, Any]


def codec_for(
    job: JobSettings, method: Method, number: int, direction: Literal["up", "down"], fineness: int = 0
) -> Codec | None:
    """None for exact. The daemon clips and masks whole updates."""
    if direction == "up" and job.privacy.is_on:
        return None
    match job.transfer.compression:
        case "auto" if method.coarsest_step:
            coarsest = min(method.coarsest_step, _COARSEST_STEP * 2 ** (-fineness / 2))
            share = (*_LAST_SHARES[job.rounds - number :], 1)[0] if method.coarsest_step > _FINE_STEP else 1
            step = min(coarsest * share, _STEP_FOR_EACH_ROUND * job.rounds)
            is_sampled = job.agents.per_round is not None and direction == "up"
            return {"name": "nearest", "step": min(step, _STEP_WHEN_SAMPLED) if is_sampled else step}
        case "float16":
            return {"name": "float16"}
        case "fedpaq" if direction == "up":
            return {"name": "stochastic", "bits": job.transfer.bits or 8}
    return None


def next_fineness(fineness: int, layout: Layout, before: Blob, after: Blob, residual: Blob) -> int:
    """Where a round of training goes much of the way to an optimum, the devices ask again for what a patch left out.

    The residual then counts twice, and under a coarse step each round's error is larger than the last. So the step
    shrinks for as long as the next change echoes the residual.
    """
    echoed, left_out, changed = patch.overlap(layout, before, after, residual)
    # One agent's update is on the grid already, and leaves nothing out to be echoed.
    if left_out <= changed / 100 and fineness < _SAFE_FINENESS:
        return _SAFE_FINENESS
    if echoed < _FAINT_ECHO * left_out:
        return max(fineness - 1, 0)
    return min(fineness + (3 if echoed > _STRONG_ECHO * left_out else 1), _FINEST)


def adapts(method: Method) -> bool:
    """Work that outlasts a round must keep its codec, and a step that is fine already has nothing to gain."""
    return not method.is_asynchronous and method.coarsest_step > _COARSEST_STEP * 2 ** (-_FINEST / 2)


def quantiser(codec: Codec, seed: int = 0) -> patch.Quantiser:
    if codec["name"] == "stochastic":
        return patch.stochastic(codec["bits"], np.random.default_rng(seed))
    return patch.nearest(codec["step"]) if codec["name"] == "nearest" else patch.half_precision


def feeds_back(codec: Codec) -> bool:
    """The others are unbiased, or nearly exact, by themselves."""
    return bool(codec["name"] == "nearest")


class Upload:
    """An update on its way out, as a patch from the model that it began from."""

    def __init__(self, start: bytes, trained: bytes) -> None:
        self._start, self._trained = _unnamed(start), _unnamed(trained)
        self._layout = Layout.read(self._start)
        self._records: list[bytes] = []

    def write(self, codec: Codec, seed: int, residual: bytes, file: BinaryIO) -> bytearray:
        """Return the residual to keep, which may be empty."""
        carried = _unnamed(residual) if residual and len(residual) == patch.residual_bytes(self._layout) else None
        left = bytearray()
        for encoded in patch.encode(self._layout, self._start, self._trained, quantiser(codec, seed), carried):
            self._records.append(encoded.record)
            left += encoded.residual.tobytes() if feeds_back(codec) else b""
        file.writelines(self._records)
        return left

    def errors(self) -> Iterator[tuple[str, Array]]:
        """For each trained tensor, what the coordinator makes of the patch, less what training gave."""
        received = _unnamed(b"".join(patch.apply(self._layout, self._start, _unnamed(b"".join(self._records)))))
        for tensor, offset in zip(self._layout.tensors, self._layout.offsets, strict=True):
            piece = Slice(offset, math.prod(tensor.shape), DTYPES[tensor.dtype], tensor.is_buffer)
            if is_trained(piece):
                error = np.subtract(piece.read(received), piece.read(self._trained), dtype=np.float64)
                yield tensor.name, error.reshape(tensor.shape)


def write_patched(model: bytes, patches: bytes, file: BinaryIO) -> None:
    file.writelines(patch.apply(Layout.read(_unnamed(model)), _unnamed(model), _unnamed(patches)))


def _unnamed(data: bytes) -> Blob:
    return Blob("", len(data), data)
