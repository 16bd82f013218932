"""On a convex problem, compression and secure aggregation do not move the point that a method ends on."""

import itertools

import pytest

from fedge.errors import BadInput
from support.bowls import TRAIN, Bowl, bowl_run, distance, make_bowls, optimum
from support.driver import job_with
from support.in_process import Run

SITES, ROUNDS = make_bowls(), 60
METHODS = {
    **{name: {} for name in ("fedavg", "fedprox", "scaffold", "median", "trimmed_mean", "multi_krum", "gossip")},
    **{name: {"momentum": 0.5} for name in ("fedavgm", "scaffold+fedavgm", "median+fedavgm")},
    **{name: {"server_lr": 0.3, "tau": 0.3, "beta1": 0.5} for name in ("fedadam", "fedyogi", "fedprox+fedadam")},
    "fedadagrad": {"server_lr": 3, "tau": 0.3},
    "fedprox+median": {"mu": 0.5},
    "fedbuff": {"buffer": 5},
}
TRANSFERS = {name: {"compression": name} for name in ("none", "auto", "float16", "fedpaq")}
TRANSFERS |= {f"fedpaq{bits}": {"compression": "fedpaq", "bits": bits} for bits in (4,)}
# As a share of the way from the first weights. FedPAQ adds noise, in proportion to its step.
TOLERANCES = {"auto": 0.01, "fedpaq": 1 / 127, "fedpaq4": 1 / 7}
QUICK = {("scaffold", "fedpaq", False), ("fedprox+fedadam", "auto", False)}
_exact = {}


def tables_of(method, transfer="none", is_secure=False):
    privacy = {"secure_aggregation": is_secure}
    return {"method": {"name": method, **METHODS[method]}, "transfer": TRANSFERS[transfer], "privacy": privacy}


def accepted():
    for choice in itertools.product(METHODS, TRANSFERS, (False, True)):
        try:
            job_with(**tables_of(*choice))
        except BadInput:
            continue
        if choice[1:] != ("none", False):
            yield pytest.param(*choice, marks=() if choice in QUICK else pytest.mark.slow)


@pytest.mark.parametrize(("method", "transfer", "is_secure"), list(accepted()))
def test_every_accepted_combination_ends_where_its_exact_run_does(tmp_path, method, transfer, is_secure):
    if method not in _exact:
        _exact[method] = bowl_run(tmp_path, SITES, rounds=ROUNDS, **tables_of(method)).play().weights()["weight"]
    run = bowl_run(tmp_path, SITES, rounds=ROUNDS, **tables_of(method, transfer, is_secure)).play()
    assert distance(run, _exact[method]) < TOLERANCES.get(transfer, 1e-4)


@pytest.mark.parametrize("agents", ["a", "ab", "abcdefgh"])
@pytest.mark.parametrize("lr", [0.02, 0.3])
def test_auto_stays_stable_however_far_a_round_of_training_goes(tmp_path, agents, lr):
    exact, rounded = (
        bowl_run(tmp_path, make_bowls(agents), rounds=50, train=TRAIN | {"lr": lr}, transfer=TRANSFERS[name]).play()
        for name in ("none", "auto")
    )
    assert distance(rounded, exact.weights()["weight"]) < TOLERANCES["auto"]


def test_secure_scaffold_reaches_the_optimum_with_unequal_steps_and_agents_that_come_and_go(tmp_path):
    class Unequal(Bowl):
        def train(self, model, data):
            self.settings = self.settings.model_copy(update={"steps": len(data) // 3})
            return super().train(model, data)

    def online(number):
        return "abc" if number < 5 else set("abcde") - {"abcde"[number % 5]}

    tables = tables_of("scaffold", is_secure=True) | {"train": TRAIN, "evaluate": {"every": 0}}
    assert distance(Run(tmp_path, Unequal, SITES, online, rounds=60, **tables).play(), optimum(SITES)) < 1e-4


@pytest.mark.parametrize(
    ("tables", "words"),
    [
        (tables_of("scaffold", "fedpaq4"), r"raise \[transfer\] bits to 6"),
        (tables_of("scaffold") | {"privacy": {"noise": 1}}, "pull scaffold's controls apart"),
    ],
)
def test_a_pair_that_could_not_is_refused(tables, words):
    with pytest.raises(BadInput, match=words):
        job_with(**tables)
