"""Stubs generated from proto/fedge/v1 by `make stubs`."""

# Raised when an assignment changes in a way that an older agent would get wrong.
PROTOCOL = 1
