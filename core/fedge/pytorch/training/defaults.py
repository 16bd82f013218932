"""The default loss and optimiser."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedge.errors import FedgeError
from fedge.settings.job import Train


def loss(output: Any, target: Any) -> Tensor:
    if not isinstance(output, Tensor) or not isinstance(target, Tensor):
        raise FedgeError("the default loss takes one output tensor and one target tensor; define Task.loss")
    if target.is_floating_point():
        if output.numel() != target.numel():
            raise FedgeError(
                f"the model's output has shape {tuple(output.shape)} but the float target {tuple(target.shape)}; "
                "for classes, make the targets whole numbers (torch.long), or define Task.loss"
            )
        # Reshaped, because (N, 1) against (N,) would broadcast to (N, N) without a word.
        return functional.mse_loss(output, target.reshape(output.shape).to(output.dtype))
    if output.numel() == target.numel():
        binary = target.reshape(output.shape).to(output.dtype)
        # A third class cannot be told from one score. NaN makes that loud without a wait for the device.
        return functional.binary_cross_entropy_with_logits(output, binary.where(binary == binary**2, torch.nan))
    return functional.cross_entropy(*scores_and_labels(output, target))


def optimizer(model: nn.Module, settings: Train) -> torch.optim.Optimizer:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    lr = settings.lr if settings.lr is not None else 0.01 if settings.optimizer.endswith("sgd") else 0.001
    options: dict[str, Any] = {"lr": lr, "weight_decay": settings.weight_decay}
    if settings.optimizer == "rmsprop":
        return torch.optim.RMSprop(parameters, momentum=settings.momentum, **options)
    # Fused steps are faster, and let a loss scaler work without waiting for the GPU.
    is_sparse = any(getattr(module, "sparse", False) for module in model.modules())
    options["fused"] = not is_sparse and all(p.dtype == torch.float32 and p.is_contiguous() for p in parameters)
    if settings.optimizer == "sgd":
        # A plain step is one operation already, and on a CPU fusing it costs a small model 7% of its time.
        if not (settings.momentum or settings.weight_decay) and all(p.is_cpu for p in parameters):
            options["fused"] = False
        return torch.optim.SGD(parameters, momentum=settings.momentum, **options)
    if settings.optimizer == "damped_sgd":
        # m = momentum * m + (1 - momentum) * g from m = 0. Left alone, torch would start from m = g.
        damped = torch.optim.SGD(parameters, momentum=settings.momentum, dampening=settings.momentum, **options)
        for parameter in parameters if settings.momentum else ():
            damped.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return damped
    return (torch.optim.Adam if settings.optimizer == "adam" else torch.optim.AdamW)(parameters, **options)


def scores_and_labels(output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Classes lie on the last axis of (batch, classes) and (batch, time, classes), and on axis 1 of images."""
    if (
        output.ndim <= 3
        and (output.ndim, target.ndim) != (2, 1)
        and output.numel() == target.numel() * output.shape[-1]
    ):
        return output.reshape(-1, output.shape[-1]), target.reshape(-1).long()
    return output, target.long()
