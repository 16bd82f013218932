"""What a method of your own is built from."""

from fedge.exchange.script import Ask, Compute
from fedge.methods.base import Method, Outcome, Round
from fedge.methods.fedavg import Aggregation, FedAvg
from fedge.methods.server_optimizer import ServerOptimizer

__all__ = ["Aggregation", "Ask", "Compute", "FedAvg", "Method", "Outcome", "Round", "ServerOptimizer"]
