"""Flower's own FedAvg under its deprecated `start_server`."""

from pathlib import Path

from flwr.common import Parameters, ndarrays_to_parameters
from flwr.server import ClientManager, ServerConfig, start_server
from flwr.server.strategy import FedAvg

from peers.app import ADDRESS, CLIENTS, ROUNDS
from peers.fashion import judge


class ConnectedFedAvg(FedAvg):
    def initialize_parameters(self, client_manager: ClientManager) -> Parameters:
        """Waits for every client, because the record of round 0 starts the clock."""
        client_manager.wait_for(CLIENTS)
        return ndarrays_to_parameters(judge.first_weights())


def main() -> None:
    strategy = ConnectedFedAvg(
        fraction_evaluate=0.0,
        min_fit_clients=CLIENTS,
        min_available_clients=CLIENTS,
        accept_failures=False,
        on_fit_config_fn=lambda number: {"round": number},
        evaluate_fn=lambda _number, weights, _config: judge.record_round(weights),
    )
    certificates = tuple(Path(name).read_bytes() for name in ("ca.pem", "tls.pem", "tls.key"))
    start_server(server_address=ADDRESS, config=ServerConfig(ROUNDS), strategy=strategy, certificates=certificates)


if __name__ == "__main__":
    main()
