"""Has torch and its data loaded before it connects."""

import os
from pathlib import Path

from flwr.client import NumPyClient, start_client
from flwr.common import Config, Metrics, NDArrays

from peers.app import ADDRESS
from peers.fashion import mlp


class Trainer(NumPyClient):
    def __init__(self) -> None:
        self._data = mlp.load(Path(os.environ["BENCH_DATA"]))

    def fit(self, parameters: NDArrays, config: Config) -> tuple[NDArrays, int, Metrics]:
        return mlp.train(parameters, self._data, config["round"]), len(self._data[1]), {}


if __name__ == "__main__":
    start_client(server_address=ADDRESS, client=Trainer().to_client(), root_certificates=Path("ca.pem").read_bytes())
