"""Makes a step of each optimiser's step and each read of a dataset, in whoever's loop.

torch has a hook for the first only. For the second, the reading methods of the dataset's class are wrapped, which
leaves the object and its type as the task made them.
"""

from collections.abc import Callable, Iterator
from functools import cache, wraps
from typing import Any

from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader, Subset

from fedge.worker.steps import blame_reading, step

_Method = Callable[..., Any]
_wrappers: set[_Method] = set()


@cache
def watch_torch() -> None:
    register_optimizer_step_post_hook(lambda *_: step())
    # Its batches stand for the reads of a plain list, and bring back what its worker processes raise.
    _wrap(DataLoader, "__iter__", _stepping_iteration)


def watch_dataset(data: Any) -> None:
    if isinstance(data, DataLoader | Subset):
        watch_dataset(data.dataset)
    # A model indexes tensors too.
    elif not isinstance(data, Tensor):
        _wrap(type(data), "__getitem__", _stepping_call)
        _wrap(type(data), "__getitems__", _stepping_call)
        _wrap(type(data), "__iter__", _stepping_iteration)


def _wrap(kind: type, name: str, wrapper_of: Callable[[_Method], _Method]) -> bool:
    """False if the class has no such method or, like Python's own, cannot be changed."""
    if not callable(method := getattr(kind, name, None)):
        return False
    if method not in _wrappers:
        try:
            setattr(kind, name, wrapper := wraps(method)(wrapper_of(method)))
        except TypeError:
            return False
        _wrappers.add(wrapper)
    return True


def _stepping_call(read: _Method) -> _Method:
    def stepping(*arguments: Any, **options: Any) -> Any:
        try:
            item = read(*arguments, **options)
        except Exception as error:
            blame_reading(error)
            raise
        step()
        return item

    return stepping


def _stepping_iteration(iterate: _Method) -> _Method:
    start = _stepping_call(iterate)

    def stepping(data: Any) -> Any:
        items = start(data)
        return items if _wrap(type(items), "__next__", _stepping_call) else _stepping_through(items)

    return stepping


def _stepping_through(items: Iterator[Any]) -> Iterator[Any]:
    try:
        for item in items:
            step()
            yield item
    except Exception as error:
        blame_reading(error)
        raise
