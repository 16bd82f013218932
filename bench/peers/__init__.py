"""The systems that fedge is compared with. Run one from bench/, as in `python -m peers.floor`."""
