"""`fedge simulate`: the job's real plan, round machine and task code, over virtual agents that share a pool."""

from fedge_admin.simulation.session import simulate

__all__ = ["simulate"]
