"""Flower's deployment runtime, with SecAgg+."""

from peers.flower.__main__ import main

if __name__ == "__main__":
    main("secure_app")
