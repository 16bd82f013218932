"""Flower's own FedAvg, over every client."""

from pathlib import Path

from flwr.common import Parameters, ndarrays_to_parameters
from flwr.server import ServerConfig, start_server
from flwr.server.strategy import FedAvg

from peers.app import ADDRESS, CLIENTS, ROUNDS, initial_weights, last_value, record_round


class RecordedFedAvg(FedAvg):
    def evaluate(self, server_round: int, parameters: Parameters) -> None:
        if server_round > 0:
            record_round(last_value(tensor) for tensor in parameters.tensors)


def recorded_fedavg(kind: type[RecordedFedAvg] = RecordedFedAvg) -> FedAvg:
    return kind(
        fraction_evaluate=0.0,
        min_fit_clients=CLIENTS,
        min_available_clients=CLIENTS,
        initial_parameters=ndarrays_to_parameters(list(initial_weights().values())),
    )


def main() -> None:
    certificates = tuple(Path(name).read_bytes() for name in ("ca.pem", "tls.pem", "tls.key"))
    start_server(
        server_address=ADDRESS, config=ServerConfig(ROUNDS), strategy=recorded_fedavg(), certificates=certificates
    )


if __name__ == "__main__":
    main()
