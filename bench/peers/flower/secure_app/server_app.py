"""Flower's SecAgg+, with the graph and threshold that fedge has in a small cohort."""

from flwr.app import Context
from flwr.server import LegacyContext, ServerConfig
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import Grid, ServerApp

from peers.app import CLIENTS, ROUNDS
from peers.flower_legacy.server import recorded_fedavg

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    # It clips weights to a fixed range, which must be wide enough for them.
    secure = SecAggPlusWorkflow(CLIENTS, 2 * CLIENTS // 3 + 1, max_weight=1.0, clipping_range=8.0 + ROUNDS)
    DefaultWorkflow(fit_workflow=secure)(grid, LegacyContext(context, ServerConfig(ROUNDS), recorded_fedavg()))
