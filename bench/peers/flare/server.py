"""What FLARE's server loads: the model, and a component that records each round once it is saved."""

import torch
from nvflare.apis.fl_component import FLComponent
from nvflare.apis.fl_context import FLContext
from nvflare.app_common.app_constant import AppConstants
from nvflare.app_common.app_event_type import AppEventType

from peers.app import initial_weights, record_round


class Net(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        for name, tensor in initial_weights().items():
            self.register_parameter(name, torch.nn.Parameter(torch.from_numpy(tensor)))


class Recorder(FLComponent):
    def __init__(self) -> None:
        super().__init__()
        self._last_values: list[float] = []

    def handle_event(self, event_type: str, fl_ctx: FLContext) -> None:
        if event_type == AppEventType.AFTER_AGGREGATION:
            average = fl_ctx.get_prop(AppConstants.AGGREGATION_RESULT).params
            self._last_values = [float(tensor[-1]) for tensor in average.values()]
        elif event_type == AppEventType.AFTER_LEARNABLE_PERSIST:
            record_round(self._last_values)
