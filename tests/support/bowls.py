"""A convex problem whose optimum is known: each site's loss is a bowl with a centre and a steepness of its own."""

import numpy as np
import torch
from torch import nn

import fedge
from support.in_process import Run

# Smaller tensors are never rounded.
SIZE = 1024
TRAIN = {"steps": 3, "lr": 0.1}


class Bowl(fedge.Task):
    """`sites[agent]` is its number of samples, its steepness and its centre."""

    def model(self):
        model = nn.Module()
        model.weight = nn.Parameter(torch.zeros(SIZE))
        return model

    def dataset(self, path, split):
        self.site = self.sites[path.name]
        return range(self.site[0])

    def example_input(self):
        return torch.zeros(1)

    def train(self, model, data):
        optimizer, (_, steepness, centre) = self.optimizer(model), self.site
        for _ in range(self.settings.steps):
            model.weight.grad = steepness * (model.weight.detach() - centre)
            optimizer.step()
        return self.evaluate(model, data)

    def evaluate(self, model, data):
        return {"loss": float((model.weight.detach() - self.site[2]).square().mean())}


def make_bowls(names="abcde", seed=0):
    random = np.random.default_rng(seed)
    shared = random.normal(size=SIZE) * 3
    return {
        name: (int(random.integers(5, 15)), *(torch.tensor(each, dtype=torch.float32) for each in own))
        for name in names
        for own in [(random.uniform(0.5, 3, SIZE), shared + random.normal(size=SIZE))]
    }


def optimum(sites):
    pulls = [(samples * steepness, centre) for samples, steepness, centre in sites.values()]
    return (sum(pull * centre for pull, centre in pulls) / sum(pull for pull, _ in pulls)).numpy()


def bowl_run(folder, sites, **settings):
    return Run(folder, Bowl, sites, **{"train": TRAIN, "evaluate": {"every": 0}} | settings)


def distance(run, wanted):
    """As a share of the way from the first weights, which are zero."""
    return np.linalg.norm(run.weights()["weight"] - wanted) / np.linalg.norm(wanted)
