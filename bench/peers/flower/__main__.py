"""Flower's deployment runtime: a SuperLink and SuperNodes, with TLS and node authentication."""

import shutil
import statistics
import time
from pathlib import Path

from harness import Lab, PeakMemory, isolated, parse_case, port_open, report, rss_mb
from peers import driver, keys, venvs
from peers.flower import NO_REPORTING


def start_link(lab: Lab) -> int:
    keys.write_tls(lab.folder)
    (lab.folder / "config.toml").write_text(
        f'[superlink]\ndefault = "bench"\n'
        f'[superlink.bench]\naddress = "{driver.ADDRESS}"\nroot-certificates = "{lab.folder / "ca.pem"}"\n'
    )
    tls = ["--ssl-ca-certfile", "ca.pem", "--ssl-certfile", "tls.pem", "--ssl-keyfile", "tls.key"]
    options = ["--port", driver.PORT, "--enable-supernode-auth", "--disable-runtime-dependency-installation"]
    link = lab.spawn("link", "flower-superlink", *tls, *options)
    lab.wait_for(lambda: port_open(driver.PORT), "the SuperLink to listen")
    return link


def start_node(lab: Lab, index: int) -> int:
    name = f"node{index}"
    keys.write_ssh_pair(lab.folder / f"{name}.key")
    lab.run("register", "flwr", "supernode", "register", f"{name}.pub", "bench")
    link = ["--superlink", driver.ADDRESS, "--root-certificates", "ca.pem"]
    own = ["--auth-supernode-private-key", f"{name}.key", "--port", 9100 + index]
    return lab.spawn(name, "flower-supernode", *link, *own, env={"FLWR_HOME": str(lab.folder / name)})


def main(app_name: str = "app") -> None:
    case = parse_case(__doc__)
    venv = venvs.ensure("flower")
    with isolated() as lab:
        venvs.activate(lab, venv)
        driver.prepare(lab, case)
        lab.env.update(NO_REPORTING, FLWR_HOME=str(lab.folder))
        link = start_link(lab)
        nodes = [start_node(lab, index) for index in range(case.clients)]
        lab.wait_for(lambda: all("SuperNode ID" in lab.log(f"node{i}") for i in range(case.clients)), "the nodes")
        time.sleep(3)  # Each node's executor process is still starting.
        idle_mb = statistics.mean(rss_mb(node) for node in nodes)
        app = shutil.copytree(Path(__file__).with_name(app_name), lab.folder / "app")
        with PeakMemory(link) as peak:
            lab.run("submit", "flwr", "run", app, "bench")
            round_ends = driver.follow_rounds(lab, case)
        report(round_ends, peak.mb, idle_mb)


if __name__ == "__main__":
    main()
