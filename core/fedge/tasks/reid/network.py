from collections import OrderedDict

from torch import Tensor, nn

from fedge.tasks.reid.params import CLASSIFIER, Params
from fedge.tasks.vision.inputs import Prepare
from fedge.tasks.vision.networks import backbone

BOTTLENECK = "bottleneck"


def build(params: Params, identities: int) -> nn.Sequential:
    """Pixels to one logit for each of a site's identities."""
    layers, width = backbone(params.model, params.size, params.last_stride)
    # BatchNorm would take a bias out again.
    linear = nn.Linear(width, params.embedding, bias=False)
    nn.init.kaiming_normal_(linear.weight, mode="fan_out")
    layers[BOTTLENECK] = nn.Sequential(linear, nn.BatchNorm1d(params.embedding), nn.Dropout(params.dropout))
    layers[CLASSIFIER] = classifier = nn.Linear(params.embedding, identities)
    # Near zero, so that an untrained classifier does not pull pretrained features apart.
    nn.init.normal_(classifier.weight, std=0.001)
    nn.init.zeros_(classifier.bias)
    return nn.Sequential(OrderedDict(prepare=Prepare(params), **layers))


class Embedder(nn.Module):
    """Pixels to unit vectors, through the model's own layers less its classifier."""

    def __init__(self, model: nn.Module, flip: bool) -> None:
        super().__init__()
        self.shared = nn.Sequential(OrderedDict(pair for pair in model.named_children() if pair[0] != CLASSIFIER))
        self._flip = flip

    def forward(self, pixels: Tensor) -> Tensor:
        features = self.shared(pixels)
        return nn.functional.normalize(features + self.shared(pixels.flip(2)) if self._flip else features)
