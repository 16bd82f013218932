"""fedge_rounds.py, with secure aggregation."""

from fedge_rounds import main

if __name__ == "__main__":
    main("[privacy]\nsecure_aggregation = true")
