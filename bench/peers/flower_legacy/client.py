"""Adds 1 to every weight."""

from pathlib import Path

from flwr.client import NumPyClient, start_client
from flwr.common import Config, Metrics, NDArrays

from peers.app import ADDRESS


class AddOne(NumPyClient):
    def fit(self, parameters: NDArrays, config: Config) -> tuple[NDArrays, int, Metrics]:
        return [tensor + 1 for tensor in parameters], 1, {}


if __name__ == "__main__":
    start_client(server_address=ADDRESS, client=AddOne().to_client(), root_certificates=Path("ca.pem").read_bytes())
