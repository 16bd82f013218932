"""Trains for one epoch."""

import os
from pathlib import Path

from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from peers.fashion import mlp

app = ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    data = mlp.load(Path(os.environ["BENCH_DATA"]))
    weights = mlp.train(message.content["arrays"].to_numpy_ndarrays(), data, message.content["config"]["server-round"])
    reply = {"arrays": ArrayRecord(weights), "metrics": MetricRecord({"num-examples": len(data[1])})}
    return Message(RecordDict(reply), reply_to=message)
