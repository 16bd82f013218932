"""Stubs generated from proto/fedge/v1 by `make stubs`."""

# Raised when some assignments change in a way that an older agent would get wrong. Only those ask for the new one.
PROTOCOL = 2
