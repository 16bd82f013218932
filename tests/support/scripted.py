"""An enrolled agent played by a test, message by message, over the real protocol."""

import json
import queue

import grpc
import numpy as np
import pytest

from fedge.blob import Blob
from fedge.link.channel import client_options, credentials
from fedge.link.identity import Identity
from fedge.tensors.layout import Layout, TensorSpec
from fedge.v1 import PROTOCOL
from fedge.v1 import fleet_pb2 as pb
from fedge.v1.fleet_pb2_grpc import FleetServiceStub

DESCRIPTION = json.dumps({"facts": None, "input": None}).encode()


def open_channel(identity):
    address = identity.addresses[0]
    return grpc.secure_channel(address, credentials(identity), client_options(address))


def refusal(call):
    """The status with which a call fails."""
    with pytest.raises(grpc.RpcError) as caught:
        call()
    return caught.value.code()


def update(weight, bias):
    """A payload for the Adder task's model."""
    arrays = {"weight": np.array(weight, np.float32), "bias": np.array(bias, np.float32)}
    layout = Layout(TensorSpec(name, "F32", array.shape) for name, array in arrays.items())
    return layout.header + b"".join(arrays[tensor.name].tobytes() for tensor in layout.tensors)


class ScriptedAgent:
    def __init__(self, fleet, name, dataset="data"):
        if not (fleet.folder / name).exists():
            fleet.enrol(name, {})
        self.identity = Identity.load(fleet.folder / name / "identity.toml")
        self.channel = open_channel(self.identity)
        self.stub, self._outbox = FleetServiceStub(self.channel), queue.Queue()
        self.stream = self.stub.Connect(iter(self._outbox.get, None), timeout=200)
        self.send(hello=pb.Hello(protocol=PROTOCOL, standing=pb.Standing(datasets=[dataset])))
        self.welcome = next(self.stream).welcome

    def close(self):
        self._outbox.put(None)
        self.channel.close()

    def send(self, **kind):
        self._outbox.put(pb.AgentMessage(**kind))

    def receive(self, kind="assignment"):
        return next(getattr(message, kind) for message in self.stream if message.HasField(kind))

    def answer(self, assignment, payload=b"", samples=0):
        blob = pb.Blob(digest=Blob.of(payload).digest, size=len(payload), data=payload)
        self.send(result=pb.Result(assignment=assignment.id, samples=samples, payload=blob))

    def describe(self):
        self.answer(self.receive(), DESCRIPTION)
