"""Puts models on devices. `canary` decides, with no I/O, and `rollouts` carries that out."""
