"""Puts models on devices. `versions` and `canary` decide, with no I/O, and `rollouts` carries that out."""
