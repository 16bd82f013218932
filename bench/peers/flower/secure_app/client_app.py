"""Adds 1 to every weight, under SecAgg+."""

from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp

from peers.flower_legacy.client import AddOne

app = ClientApp(client_fn=lambda context: AddOne().to_client(), mods=[secaggplus_mod])
