"""Secure aggregation and differential privacy. `guard.py` decides what leaves a device."""

# The kind of assignment that is one step of a secure sum.
MASKING = "masking"
