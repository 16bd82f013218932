"""A linear model or an MLP that takes raw values, so that its export needs no preprocessing."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from fedge.data.tables.params import Params
from fedge.data.tables.schema import Field, Schema


class Encoder(nn.Module):
    """Standardised numbers with the mean where missing, flags for the missing, and one-hot categories."""

    numeric: Tensor
    means: Tensor
    scales: Tensor
    flagged: Tensor
    categorical: Tensor
    codes: Tensor

    def __init__(self, fields: Sequence[Field]) -> None:
        super().__init__()
        numeric = {position: field for position, field in enumerate(fields) if field.categories is None}
        one_hot = [(position, code) for position, f in enumerate(fields) for code in range(len(f.categories or ()))]
        constants = {
            "numeric": list(numeric),
            "means": [field.mean for field in numeric.values()],
            "scales": [field.scale for field in numeric.values()],
            "flagged": [position for position, field in numeric.items() if field.has_missing],
            "categorical": [position for position, _ in one_hot],
            "codes": [float(code) for _, code in one_hot],
        }
        for name, values in constants.items():
            # Everyone has them from the pooled facts, so they are not sent with the weights.
            self.register_buffer(name, torch.tensor(values), persistent=False)
        self.width = len(self.numeric) + len(self.flagged) + len(self.codes)

    def forward(self, raw: Tensor) -> Tensor:
        parts = []
        if len(self.numeric):
            scaled = (raw.index_select(1, self.numeric) - self.means) / self.scales
            parts.append(scaled.masked_fill(scaled.isnan(), 0))
        if len(self.flagged):
            parts.append(raw.index_select(1, self.flagged).isnan().to(raw.dtype))
        if len(self.codes):
            parts.append((raw.index_select(1, self.categorical) == self.codes).to(raw.dtype))
        return torch.cat(parts, 1)


class Network(nn.Module):
    """Gives a logit for each class, or one quantity in the label's own units."""

    def __init__(self, schema: Schema, params: Params) -> None:
        super().__init__()
        self.encoder, self._label = Encoder(schema.features), schema.label
        widths = [self.encoder.width, *(params.hidden if params.model == "mlp" else ())]
        self.body = nn.Sequential()
        for inputs, outputs in pairwise(widths):
            self.body.extend([nn.Linear(inputs, outputs), nn.ReLU(), nn.Dropout(params.dropout)])
        self.head = nn.Linear(widths[-1], len(schema.label.categories or ()) or 1)

    def forward(self, raw: Tensor) -> Tensor:
        output: Tensor = self.head(self.body(self.encoder(raw)))
        return output if self._label.categories else output.float() * self._label.scale + self._label.mean
