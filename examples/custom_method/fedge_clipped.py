"""A method from another package: FedAvg in which no update moves the weights further than `max_norm`."""

from pydantic import Field

from fedge.methods import FedAvg
from fedge.tensors.reduce import weighted_mean


class Clipped(FedAvg):
    # Each field is a key under [method], checked at submit.
    max_norm: float = Field(1, gt=0)

    def reducer(self, this, updates):
        shares = [
            share * self.max_norm / max(update.norm, self.max_norm)
            for share, update in zip(self.shares(updates), updates, strict=True)
        ]
        # What clipping takes from the updates stays with the global model.
        start = this.model.blob
        blobs, shares = [start, *(update.payload for update in updates)], [max(0, 1 - sum(shares)), *shares]
        plain = super().reducer(this, updates)
        # This is called for one slice of the model at a time. Buffers, such as running means, are not clipped.
        return lambda piece: plain(piece) if piece.is_buffer else weighted_mean(piece, start, blobs, shares)
