"""NVIDIA FLARE, provisioned with mutual TLS and tuned for speed. Its server saves the model every round."""

import json
import statistics
import time
from pathlib import Path

from harness import Lab, PeakMemory, isolated, parse_case, port_open, report, rss_mb
from peers import driver, venvs

ADMIN = "admin@example.com"
SERVER = "localhost"


def provision(lab: Lab, sites: list[str]) -> Path:
    """Return the folder that holds each participant's startup kit."""
    project = {
        "api_version": 3,
        "name": "bench",
        "participants": [
            {"name": SERVER, "type": "server", "org": "bench", "fed_learn_port": driver.PORT},
            {"name": ADMIN, "type": "admin", "org": "bench", "role": "project_admin"},
            *({"name": site, "type": "client", "org": "bench"} for site in sites),
        ],
        "builders": [
            {"path": "nvflare.lighter.impl.workspace.WorkspaceBuilder"},
            {"path": "nvflare.lighter.impl.static_file.StaticFileBuilder", "args": {"scheme": "tcp"}},
            {"path": "nvflare.lighter.impl.cert.CertBuilder"},
            {"path": "nvflare.lighter.impl.signature.SignatureBuilder"},
        ],
    }
    (lab.folder / "project.yml").write_text(json.dumps(project))
    lab.run("provision", "nvflare", "provision", "-p", "project.yml", "-w", "kits")
    kits = lab.folder / "kits/bench/prod_00"
    # By default the server keeps its jobs outside the lab.
    resources = (kits / SERVER / "local/resources.json.default").read_text()
    (kits / SERVER / "local/resources.json").write_text(resources.replace("/tmp/nvflare", str(lab.folder / "store")))
    return kits


def start(lab: Lab, kit: Path) -> int:
    return lab.spawn(kit.name, "bash", kit / "startup/sub_start.sh", "--once")


def main(*submit_options: str) -> None:
    case = parse_case(__doc__)
    venv = venvs.ensure("flare")
    sites = [f"site-{index}" for index in range(case.clients)]
    with isolated() as lab:
        venvs.activate(lab, venv)
        driver.prepare(lab, case)
        lab.env["OMP_NUM_THREADS"] = "1"  # The participants share the cores.
        kits = provision(lab, sites)
        server = start(lab, kits / SERVER)
        lab.wait_for(lambda: port_open(driver.PORT), "the server to listen")
        clients = [start(lab, kits / site) for site in sites]
        lab.wait_for(lambda: all("Successfully registered" in lab.log(site) for site in sites), "the clients")
        time.sleep(1)  # A client goes on loading after it has registered.
        idle_mb = statistics.mean(rss_mb(client) for client in clients)
        with PeakMemory(server) as peak:
            lab.run("submit", "python", "-m", "peers.flare.submit", kits / ADMIN, *submit_options)
            round_ends = driver.follow_rounds(lab, case)
        report(round_ends, peak.mb, idle_mb)


if __name__ == "__main__":
    main()
