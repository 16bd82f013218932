"""Least squares at unlike sites, with its gradient written out: the reference for the methods."""

import numpy as np

FULL_BATCH = {"batch_size": 1000, "steps": 3, "lr": 0.1}


def make_sites(sizes=(4, 6, 10), seed=0):
    random, sites = np.random.default_rng(seed), {}
    for name, size in zip("abcdefghij", sizes, strict=False):
        x = random.normal(size=(size, 2)) * random.uniform(0.5, 1.5, 2)
        sites[name] = x, x @ random.normal(size=2) * 2 + random.normal(size=size) / 10
    return sites


def gradient(site, w):
    x, y = site[:2]
    return 2 * x.T @ (x @ w - y) / len(y)


def descend(site, w, extra=lambda w: 0, steps=3, lr=0.1):
    for _ in range(steps):
        w = w - lr * (gradient(site, w) + extra(w))
    return w


def mean(sites, by_agent):
    return np.average(list(by_agent.values()), axis=0, weights=[len(sites[agent][1]) for agent in by_agent])


def optimum(sites):
    return np.linalg.lstsq(*(np.concatenate([site[column] for site in sites.values()]) for column in (0, 1)))[0]


def w_of(run, number=-1, blob="model"):
    return run.weights(number, blob)["weight"][0]
