"""The coordinate-wise trimmed mean and median (Yin et al., 2018). Agents count equally, as any may lie about size."""

from pydantic import Field

from fedge.exchange.reply import Reply
from fedge.methods.base import Round
from fedge.methods.fedavg import Aggregation, Reducer
from fedge.tensors.reduce import trimmed_mean


class Median(Aggregation):
    @property
    def fewest_agents(self) -> int:
        return 3

    def dropped(self, agents: int) -> int:
        """How many values go from each end."""
        return (agents - 1) // 2

    def reducer(self, this: Round, updates: list[Reply]) -> Reducer:
        payloads = [update.payload for update in updates]
        return lambda piece: trimmed_mean(piece, this.model.blob, payloads, self.dropped(len(payloads)))


class TrimmedMean(Median):
    trim: float = Field(0.2, gt=0, lt=0.5)

    def dropped(self, agents: int) -> int:
        return min(max(1, int(self.trim * agents + 1e-9)), super().dropped(agents))
