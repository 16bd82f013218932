"""What an agent sees of an exchange."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from fedge.blob import Blob

DESCRIBE, TRAIN, EVALUATE = "describe", "train", "evaluate"
# One step of a secure sum.
MASKING = "masking"


@dataclass(frozen=True)
class Work:
    kind: str
    round: int
    inputs: Mapping[str, Blob] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    # What one agent gets on top of `inputs`. It must be the same if this round is played again.
    inputs_for: Callable[[str], Mapping[str, Blob]] = lambda agent: {}
    # Given the digest of a model that an agent has, what turns that into its "model" input, if anything smaller does.
    patch_from: Callable[[str], Blob | None] = lambda digest: None

    @cached_property
    def digest(self) -> str:
        """The same whenever the same is asked, so that after a restart agents see that they have done it already."""
        return fingerprint(self.round, self.kind, [blob.digest for blob in self.inputs.values()], self.options)

    @property
    def keeps_state(self) -> bool:
        """Whether what a device keeps moves on with it."""
        return self.kind == TRAIN

    def inputs_of(self, agent: str) -> dict[str, Blob]:
        return {**self.inputs, **self.inputs_for(agent)}

    def adding(self, inputs: Mapping[str, Blob] = {}, options: Mapping[str, Any] = {}) -> Self:
        return replace(self, inputs={**self.inputs, **inputs}, options={**self.options, **options})


def fingerprint(*parts: object) -> str:
    return Blob.of(json.dumps(parts).encode()).digest[:24]
