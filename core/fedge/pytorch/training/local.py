"""One round on a device, as a method sees it. The schedule, kept state and the method all act on the optimiser."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any, BinaryIO

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fedge.errors import FedgeError
from fedge.job import Job
from fedge.methods.base import KEPT_PREFIX, Correction
from fedge.pytorch.training.hooks import TaskHooks
from fedge.tensors.layout import Layout
from fedge.tensors.vector import by_name

# In the file that a device keeps, beside its private tensors and the method's.
_OPTIMIZER = "optimizer/"


class LocalRound:
    """It is the `Local` that a method is given."""

    def __init__(
        self,
        job: Job,
        model: nn.Module,
        layout: Layout,
        inputs: Mapping[str, BinaryIO],
        kept: Mapping[str, Tensor],
        options: Mapping[str, Any],
        samples: int,
    ) -> None:
        self._job, self._model, self._layout, self._inputs = job, model, layout, inputs
        self.options, self.samples = options, samples
        self.kept = {name: t.to(self._device) for name, t in _under(KEPT_PREFIX, kept).items()}
        self.plain_sgd_lr_sum: float | None = 0.0
        self._optimizer_state = _under(_OPTIMIZER, kept)
        self._optimizers: list[Optimizer] = []
        self._correction: Correction | None = None
        self._steps = 0

    @cached_property
    def parameters(self) -> dict[str, Tensor]:
        everything = dict(self._model.named_parameters(remove_duplicate=False))
        shared = (tensor.name for tensor in self._layout.tensors if tensor.name in everything)
        return {name: everything[name] for name in shared if everything[name].requires_grad}

    @cached_property
    def start(self) -> dict[str, Tensor]:
        return {name: parameter.detach().clone() for name, parameter in self.parameters.items()}

    def vector(self, name: str) -> dict[str, Tensor]:
        arrays = by_name(self._layout, self._inputs[name].read() if name in self._inputs else None)
        return {key: torch.from_numpy(arrays[key]).to(value.device) for key, value in self.parameters.items()}

    @contextmanager
    def steering(self, task: TaskHooks) -> Iterator[None]:
        """Act on each optimiser that `task.optimizer` makes meanwhile, and fail if none of them takes a step."""
        settings, make = self._job.train, task.optimizer
        self._correction = self._job.method.before_training(self)
        wanted = {
            f"the method {self._job.method.name}": self._correction,
            "the learning-rate schedule": settings.is_scheduled,
            "keep_optimizer": settings.keep_optimizer,
        }
        if not (needs := [name for name, is_on in wanted.items() if is_on]):
            yield
            return
        with ExitStack() as undo:

            def optimizer(*arguments: Any, **options: Any) -> Optimizer:
                made = self._adopt(make(*arguments, **options))
                undo.callback(made.register_step_pre_hook(self._before_step).remove)
                return made

            vars(task)["optimizer"] = optimizer
            undo.callback(vars(task).pop, "optimizer")
            yield
        if not self._steps:
            raise FedgeError(
                f"{' and '.join(needs)} can only act through the optimiser, which Task.train bypasses; "
                "in each call of train, take it from self.optimizer(model) and call its step()"
            )

    def to_keep(self) -> dict[str, Tensor]:
        tensors = {KEPT_PREFIX + name: tensor for name, tensor in self.kept.items()}
        for number, optimizer in enumerate(self._optimizers if self._job.train.keep_optimizer else ()):
            for index, state in optimizer.state_dict()["state"].items():
                for key, value in state.items():
                    if not isinstance(value, Tensor | int | float | None):
                        raise FedgeError(f"keep_optimizer cannot keep the {key} of {type(optimizer).__name__}")
                    if value is not None:
                        form = "tensor" if isinstance(value, Tensor) else "number"
                        tensors[f"{_OPTIMIZER}{number}/{index}/{form}/{key}"] = torch.as_tensor(value).to_dense()
        return tensors

    @property
    def _device(self) -> torch.device:
        return next(self._model.parameters()).device

    def _adopt(self, optimizer: Optimizer) -> Optimizer:
        for group in optimizer.param_groups:
            group["lr"] = group["lr"] * self.options.get("lr_scale", 1)
        if kept := _under(f"{len(self._optimizers)}/", self._optimizer_state):
            _restore(optimizer, kept)
        self._optimizers.append(optimizer)
        return optimizer

    @torch.no_grad()
    def _before_step(self, optimizer: Optimizer, arguments: Any, options: Any) -> None:
        self._steps += 1
        if not self._correction:
            return
        if any(arguments[1:]) or options.get("closure"):
            raise FedgeError(f"{self._job.method.name} cannot correct gradients that a closure computes inside step()")
        self._add_up_lr(optimizer)
        # A fused optimiser under a loss scaler is handed gradients that are still scaled.
        scale = getattr(optimizer, "grad_scale", None)
        stepped = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        for name, parameter in self.parameters.items():
            if id(parameter) in stepped:
                term = self._correction(name, parameter)
                term = term if scale is None else term * scale
                if parameter.grad is None or parameter.grad.is_sparse:
                    parameter.grad = (
                        torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
                    )
                parameter.grad.add_(term)

    def _add_up_lr(self, optimizer: Optimizer) -> None:
        rates = {float(group["lr"]) for group in optimizer.param_groups}
        is_plain = type(optimizer) is torch.optim.SGD and not any(group["momentum"] for group in optimizer.param_groups)
        if self.plain_sgd_lr_sum is not None:
            self.plain_sgd_lr_sum = self.plain_sgd_lr_sum + rates.pop() if is_plain and len(rates) == 1 else None


def _under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def _restore(optimizer: Optimizer, kept: Mapping[str, Tensor]) -> None:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    states: dict[int, dict[str, Any]] = {}
    for name, tensor in kept.items():
        index, form, key = name.split("/", 2)
        states.setdefault(int(index), {})[key] = tensor if form == "tensor" else tensor.item()
    whole = optimizer.state_dict()
    for number, state in states.items():
        # A private head that changed its shape starts again, and so does its state.
        shapes = {value.shape for value in state.values() if isinstance(value, Tensor) and value.ndim}
        if number < len(parameters) and (not shapes or parameters[number].shape in shapes):
            whole["state"][number] = state
    optimizer.load_state_dict(whole)
