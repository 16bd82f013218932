"""Flower's simulation engine on Ray, with an actor for each core and its state in memory."""

import time

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation

import simulation_work as work

AGENTS, PER_ROUND, ROUNDS = work.case()
client, server = ClientApp(), ServerApp()


@client.train()
def train(message: Message, context: Context) -> Message:
    model = work.mlp()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    optimizer = torch.optim.SGD(model.parameters(), work.LR)
    images, labels = work.shuffled_share(int(context.node_config["partition-id"]))
    for inputs, targets in zip(images.split(work.BATCH), labels.split(work.BATCH), strict=True):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
    content = {"arrays": ArrayRecord(model.state_dict()), "metrics": MetricRecord({"num-examples": len(labels)})}
    return Message(RecordDict(content), reply_to=message)


@server.main()
def main(grid: Grid, context: Context) -> None:
    model, ends = work.mlp(), []
    strategy = FedAvg(PER_ROUND / AGENTS, fraction_evaluate=0, min_train_nodes=PER_ROUND, min_available_nodes=AGENTS)
    first = ArrayRecord(model.state_dict())
    result = strategy.start(grid, first, ROUNDS, evaluate_fn=lambda number, arrays: ends.append(time.monotonic()))
    model.load_state_dict(result.arrays.to_torch_state_dict())
    work.report(ends[1:], model)


if __name__ == "__main__":
    backend = {"client_resources": {"num_cpus": 1, "num_gpus": 0}, "init_args": {"include_dashboard": False}}
    run_simulation(server, client, AGENTS, backend_config=backend)
