"""FedBuff beside synchronous rounds, with one agent in five 20x slower. Times are on the simulator's virtual clock."""

import statistics
import sys
import tempfile
from itertools import accumulate
from pathlib import Path

from fashion_jobs import prepare, simulated_rounds

TARGET = 0.82
METHODS = {"fedavg": {"rounds": 24}, "fedbuff": {"rounds": 100, "method": {"name": "fedbuff", "buffer": 4}}}


def seconds_to_target(method: str, data: Path) -> float:
    changes = METHODS[method] | {"transfer": {}}
    rounds = simulated_rounds("fashion_mlp", changes, data, agents=10, split="iid", slow=0.2, slowdown=20)
    scores = [each["metrics"]["accuracy"] for each in rounds]
    # An asynchronous round is scored on only its own agents' test data, so one lucky score must not count.
    window = 3 if method == "fedbuff" else 1
    for index, seconds in enumerate(accumulate(each["virtual_seconds"] for each in rounds), start=1):
        if statistics.mean(scores[max(0, index - window) : index]) >= TARGET:
            print(
                f"{method:8} reaches {TARGET:.0%} in round {index}, after {seconds:.0f} s; it ends on {scores[-1]:.2%}"
            )
            return seconds
    sys.exit(f"{method} never reached {TARGET:.0%}")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        data = prepare(Path(name))
        lead = seconds_to_target("fedavg", data) / seconds_to_target("fedbuff", data)
    print(f"{lead:.1f}x sooner; 3x or more: {'met' if lead >= 3 else 'missed'}")
    sys.exit(lead < 3)


if __name__ == "__main__":
    main()
