"""Adds 1 to every weight, through FLARE's Client API."""

import nvflare.client as flare

flare.init()
while flare.is_running():
    weights = {name: tensor + 1 for name, tensor in flare.receive().params.items()}
    flare.send(flare.FLModel(params=weights, meta={"NUM_STEPS_CURRENT_ROUND": 1}))
