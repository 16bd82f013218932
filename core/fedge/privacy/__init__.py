"""Secure aggregation and differential privacy. `guard.py` decides what leaves a device."""
