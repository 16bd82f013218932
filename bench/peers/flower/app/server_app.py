"""Flower's own FedAvg, over every node."""

from flwr.app import Array, ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from peers.app import CLIENTS, ROUNDS, initial_weights, last_value, record_round

app = ServerApp()


def record(number: int, arrays: ArrayRecord) -> None:
    if number > 0:
        record_round(last_value(array.data) for array in arrays.values())


@app.main()
def main(grid: Grid, context: Context) -> None:
    arrays = ArrayRecord({name: Array(tensor) for name, tensor in initial_weights().items()})
    strategy = FedAvg(fraction_evaluate=0.0, min_train_nodes=CLIENTS, min_available_nodes=CLIENTS)
    strategy.start(grid, arrays, num_rounds=ROUNDS, evaluate_fn=record)
