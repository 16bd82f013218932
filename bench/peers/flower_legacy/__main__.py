"""Flower's deprecated `start_server`: TLS for the server only, no client authentication and nothing on disk."""

from harness import PeakMemory, isolated, parse_case, port_open, report
from peers import driver, keys, venvs
from peers.flower import NO_REPORTING


def main() -> None:
    case = parse_case(__doc__)
    venv = venvs.ensure("flower")
    with isolated() as lab:
        venvs.activate(lab, venv)
        driver.prepare(lab, case)
        lab.env.update(NO_REPORTING, FLWR_HOME=str(lab.folder))
        keys.write_tls(lab.folder)
        server = lab.spawn("server", "python", "-m", "peers.flower_legacy.server")
        lab.wait_for(lambda: port_open(driver.PORT), "the server to listen")
        with PeakMemory(server) as peak:
            for index in range(case.clients):
                lab.spawn(f"client{index}", "python", "-m", "peers.flower_legacy.client")
            round_ends = driver.follow_rounds(lab, case)
        report(round_ends, peak.mb)


if __name__ == "__main__":
    main()
