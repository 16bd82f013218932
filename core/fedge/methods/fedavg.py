"""FedAvg (McMahan et al., 2017): the mean of the agents' weights, weighted by their samples."""

from fedge.methods.base import Method, Outcome, Round
from fedge.methods.exchange import Script
from fedge.tensors.reduce import weighted_mean


class FedAvg(Method):
    def run_round(self, this: Round) -> Script[Outcome]:
        updates = yield this.training
        samples = sum(update.samples for update in updates)
        shares = [update.samples / samples for update in updates]
        payloads = [update.payload for update in updates]
        model = this.model.rewrite(
            lambda piece: weighted_mean(piece, this.model.blob, payloads, shares), this.new_file()
        )
        return Outcome(model, updates)
