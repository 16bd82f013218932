"""A fleet with a finished job of trees, whose every round is a model to promote, and which needs no torch."""

import json

import numpy as np
import tomli_w

import fedge
from fedge_admin.job_files import read_job
from support.commands import eventually

ROUNDS = 16


def rows(seed, number):
    """Four features and a noisy class."""
    random = np.random.default_rng(seed)
    features = random.normal(size=(number, 4)).astype(np.float32)
    return features, (features[:, 0] * features[:, 1] + features[:, 2] + random.normal(0, 0.5, number) > 0).astype(int)


def held_out(agent):
    return rows([1, *agent.encode()], 300)


def write_table(folder, agent, with_test_data=True):
    folder.mkdir(parents=True, exist_ok=True)
    parts = {"train": rows([0, *agent.encode()], 1500), **({"test": held_out(agent)} if with_test_data else {})}
    for part, columns in parts.items():
        np.savetxt(folder / f"{part}.csv", np.column_stack(columns), "%.9g", ",", header="p,q,r,s,y", comments="")
    return folder


def add_devices(fleet, *names, with_test_data=True, **settings):
    for name in names:
        fleet.enrol(name, {"data": write_table(fleet.data(name), name, with_test_data)}, **settings)
        fleet.start(name)
    fleet.wait_until_online(*names)


def grow_trees(fleet, name="trees"):
    """Later rounds are better, and the last one's file is too large for the database."""
    (folder := fleet.folder / name).mkdir()
    job = {"name": name, "task": "table", "dataset": "data", "rounds": ROUNDS, "agents": {"min": 1}}
    job |= {"method": {"name": "trees", "max_depth": 10, "eta": 0.15, "min_child_weight": 0}, "params": {"label": "y"}}
    (folder / "job.toml").write_text(tomli_w.dumps(job | {"evaluate": {"metric": "loss"}}))
    return fleet.finish(fleet.client.submit(read_job(folder).bundle, None)["id"])


def promote(fleet, name, which=ROUNDS, job="trees", **terms):
    """Without the command, which takes a second to start. Returns the version's number."""
    return fleet.client.call("PromoteModel", job=job, round=str(which), name=name, terms=json.dumps(terms))["version"]


def show(fleet, name):
    model = fleet.client.call("ShowModel", name=name)
    return model | {"devices": {device["name"]: device for device in model["devices"]}}


def until_device(fleet, name, agent, seconds=90, **expected):
    """The device's row, once it has these values."""
    found = {}

    def matches():
        found.update(show(fleet, name)["devices"].get(agent, {}))
        return expected.items() <= found.items()

    try:
        eventually(matches, seconds)
    except AssertionError:
        raise AssertionError(f"{agent} never had {expected}: {found}") from None
    return found


def until_running(fleet, name, version, *agents):
    for agent in agents:
        until_device(fleet, name, agent, version=version, state="running")


def until_decided(fleet, name):
    return eventually(lambda: (v := show(fleet, name)["versions"][-1])["state"] != "canary" and v, 90)


def served_round(fleet, agent, name):
    """As an application on the device finds it."""
    return int(fedge.Predictor(name, state_dir=fleet.folder / agent).metadata["fedge.round"])
