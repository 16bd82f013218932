"""FLARE with a hand-written executor in place of its Client API, whose 0.5 s poll no setting shortens."""

from peers.flare.__main__ import main

if __name__ == "__main__":
    main("--plain-executor")
