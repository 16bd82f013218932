"""Inputs that come at different rates, from files or from another process, read in step. It needs no torch."""

from fedge.streams.group import Block, Channels, Group, Step
from fedge.streams.inputs import Inputs, read_blocks, read_labels
from fedge.streams.remote import ProviderError, Remote, SystemFault
from fedge.streams.server import serve

__all__ = [
    "Block",
    "Channels",
    "Group",
    "Inputs",
    "ProviderError",
    "Remote",
    "Step",
    "SystemFault",
    "read_blocks",
    "read_labels",
    "serve",
]
