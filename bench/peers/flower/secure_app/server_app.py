"""Flower's SecAgg+, with the graph and threshold that fedge has in a small cohort."""

from flwr.app import Context
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import LegacyContext, ServerConfig
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import Grid, ServerApp

from peers.app import CLIENTS, ROUNDS
from peers.flower_legacy.server import RecordedFedAvg, recorded_fedavg

app = ServerApp()


class AlreadyAveraged(RecordedFedAvg):
    """Every result holds the mean, in float64. Flower is spared averaging those, and sending twice the bytes."""

    def aggregate_fit(self, server_round, results, failures):
        mean = parameters_to_ndarrays(results[0][1].parameters)
        return ndarrays_to_parameters([tensor.astype("float32") for tensor in mean]), {}


@app.main()
def main(grid: Grid, context: Context) -> None:
    # It clips weights to a fixed range, which must be wide enough for them.
    secure = SecAggPlusWorkflow(CLIENTS, 2 * CLIENTS // 3 + 1, max_weight=1.0, clipping_range=8.0 + ROUNDS)
    DefaultWorkflow(fit_workflow=secure)(
        grid, LegacyContext(context, ServerConfig(ROUNDS), recorded_fedavg(AlreadyAveraged))
    )
