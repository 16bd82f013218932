"""Drives jobs over the agents that are connected: the I/O around `rounds`."""
