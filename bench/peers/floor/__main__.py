"""The floor: a bare FedAvg round in Python over mutual-TLS gRPC, with only what a durable system cannot skip.

That is hashing on both sides, a finite check, spooling each update and an fsync of the model.
"""

import sys

from harness import PeakMemory, isolated, parse_case, port_open, report
from peers import driver, keys


def main() -> None:
    case = parse_case(__doc__)
    with isolated() as lab:
        driver.prepare(lab, case)
        keys.write_tls(lab.folder)
        server = lab.spawn("server", sys.executable, "-m", "peers.floor.server")
        lab.wait_for(lambda: port_open(driver.PORT), "the server to listen")
        with PeakMemory(server) as peak:
            for index in range(case.clients):
                lab.spawn(f"client{index}", sys.executable, "-m", "peers.floor.client")
            round_ends = driver.follow_rounds(lab, case)
        report(round_ends, peak.mb)


if __name__ == "__main__":
    main()
