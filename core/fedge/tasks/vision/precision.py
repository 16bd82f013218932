"""The precision that the image tasks train in."""

import torch

from fedge.settings.job import Train


def with_default_precision(settings: Train, device: torch.device) -> Train:
    """Mixed on a GPU that has bfloat16, unless the job says. That has float32's range, so nothing new overflows."""
    if "mixed_precision" in settings.model_fields_set or device.type != "cuda":
        return settings
    return settings.model_copy(update={"mixed_precision": torch.cuda.is_bf16_supported(including_emulation=False)})
