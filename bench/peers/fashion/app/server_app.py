"""Flower's own FedAvg, over every node."""

from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from peers.app import CLIENTS, ROUNDS
from peers.fashion import judge

app = ServerApp()


def record(number: int, arrays: ArrayRecord) -> None:
    judge.record_round(arrays.to_numpy_ndarrays())


@app.main()
def main(grid: Grid, context: Context) -> None:
    strategy = FedAvg(fraction_evaluate=0.0, min_train_nodes=CLIENTS, min_available_nodes=CLIENTS)
    strategy.start(grid, ArrayRecord(judge.first_weights()), num_rounds=ROUNDS, evaluate_fn=record)
