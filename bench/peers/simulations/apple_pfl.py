"""Apple's pfl, as one process or, under torchrun, as one for each core."""

import os
import time

import numpy as np
import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel

import simulation_work as work


class Clock(TrainingProcessCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
        self.ends.append(time.monotonic())
        return False, Metrics()


def main() -> None:
    agents, per_round, rounds = work.case()
    np.random.seed(0)
    torch.manual_seed(0)
    module, clock = work.mlp(), Clock()
    module.loss = lambda inputs, targets: torch.nn.functional.cross_entropy(module(inputs), targets.long())
    module.metrics = lambda inputs, targets: {"loss": Weighted(module.loss(inputs, targets).item(), 1)}
    model = PyTorchModel(module, torch.optim.SGD, torch.optim.SGD(module.parameters(), lr=1))
    data = FederatedDataset(
        lambda agent: Dataset(work.shuffled_share(agent)), get_user_sampler("random", list(range(agents)))
    )
    FederatedAveraging().run(
        # It evaluates in the first round only, which is not timed.
        NNAlgorithmParams(rounds, evaluation_frequency=rounds, train_cohort_size=per_round, val_cohort_size=0),
        SimulatedBackend(data, data),
        model,
        NNTrainHyperParams(local_num_epochs=1, local_learning_rate=work.LR, local_batch_size=work.BATCH),
        NNEvalHyperParams(local_batch_size=None),
        callbacks=[clock],
    )
    if os.environ.get("RANK", "0") == "0":
        work.report(clock.ends, module)
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
