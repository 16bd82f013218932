"""The tensors that every contender averages."""


def sizes(total: int) -> list[int]:
    """Split `total` parameters as ResNet-18 does over its 62 tensors; under a million, as a two-layer net does."""
    model = _resnet18() if total >= 1_000_000 else [900, 30, 60, 10]
    scale = total / sum(model)
    scaled = [max(2, round(size * scale)) for size in model]
    scaled[scaled.index(max(scaled))] += total - sum(scaled)
    return scaled


def _resnet18() -> list[int]:
    tensors, inputs = [9408, 64, 64], 64
    for width in (64, 64, 128, 128, 256, 256, 512, 512):
        tensors += [inputs * width * 9, width, width, width * width * 9, width, width]
        if inputs != width:
            tensors += [inputs * width, width, width]
        inputs = width
    return [*tensors, 512_000, 1000]
