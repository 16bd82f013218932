"""How long the everyday commands take to answer, and the demo to finish."""

import statistics
import subprocess
import sys
import time
from pathlib import Path

from fedge_admin.loopback import COORDINATOR, LoopbackFleet
from harness import isolated

# Arguments, runs, and the seconds allowed.
COMMANDS = [(["--help"], 10, 0.5), (["agent", "list"], 10, 0.5), (["demo"], 1, 30)]


def main() -> None:
    is_met = []
    with isolated() as lab, LoopbackFleet(lab.folder) as fleet:
        fleet.start(COORDINATOR)
        fleet.enrol("pi", {})
        for arguments, runs, limit in COMMANDS:
            command, times = [Path(sys.executable).with_name("fedge"), "--profile", fleet.profile, *arguments], []
            for _ in range(runs):
                started = time.monotonic()
                subprocess.run(command, cwd=lab.folder, check=True, capture_output=True)
                times.append(time.monotonic() - started)
            is_met.append((seconds := statistics.median(times)) < limit)
            print(
                f"fedge {' '.join(arguments):12}{seconds:6.2f} s   under {limit}: {'met' if is_met[-1] else 'missed'}"
            )
    sys.exit(not all(is_met))


if __name__ == "__main__":
    main()
