"""Time fedge's real daemons, with TLS, durability, checks, the sandbox and metrics all on. Prints one JSON line."""

import json
import sys
import time
from itertools import accumulate
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from harness import BenchError, PeakMemory, isolated, parse_case, port_open, report, rss_mb

HERE = Path(__file__).parent
JOB = """
name = "bench"
task = "add_one:AddOne"
dataset = "none"
rounds = {rounds}
params.total = {params}

[agents]
{agents}
"""


def write_job(folder: Path, params: int, rounds: int, agents: str) -> Path:
    folder.mkdir()
    (folder / "job.toml").write_text(JOB.format(rounds=rounds, agents=agents, params=params))
    for name in ("add_one.py", "shapes.py"):
        (folder / name).write_bytes((HERE / name).read_bytes())
    return folder


def main(more_tables: str = "") -> None:
    case = parse_case(__doc__)
    fedge, agent, coordinator = (
        Path(sys.executable).with_name(f"fedge{end}") for end in ("", "-agent", "-coordinator")
    )
    with isolated() as lab:
        admin = (fedge, "--profile", "coordinator/admin.toml")
        lab.run("init", coordinator, "init", "--state-dir", "coordinator", "--host", "127.0.0.1")
        server = lab.spawn("coordinator", coordinator, "run", "--state-dir", "coordinator")
        lab.wait_for(lambda: port_open(7443), "the coordinator")
        token = lab.run("token", *admin, "token", "create", "--uses", case.clients).split()[-1]
        write_job(lab.folder / "job", case.params, case.rounds, f"min = {case.clients}\n{more_tables}")
        agents = []
        for index in range(case.clients):
            name = f"agent{index}"
            lab.run(f"join{index}", agent, "join", token, "--state-dir", name, "--name", name, "--dataset", "none=job")
            agents.append(lab.spawn(name, agent, "run", "--state-dir", name, "--metrics", f"127.0.0.1:{9800 + index}"))
        lab.wait_for(lambda: lab.log("coordinator").count(" connected") == case.clients, "the agents")
        time.sleep(2)
        idle = max(map(rss_mb, agents))
        lab.run("submit", *admin, "job", "submit", "job")
        # Memory counts from when the worker that built the first weights has gone: that is, during rounds.
        lab.wait_for(lambda: "first weights committed" in lab.log("coordinator"), "the first weights", seconds=300)
        with PeakMemory(server) as peak:
            lab.wait_for(lambda: "completed" in lab.log("coordinator"), "the job", seconds=600)
        rounds = json.loads(lab.run("show", *admin, "job", "show", "bench", "--json"))["rounds"]
        lab.run("export", *admin, "model", "export", "bench", "-o", "model.safetensors")
        first_values = [tensor[0] for tensor in load_file(lab.folder / "model.safetensors").values()]
        if not np.allclose(first_values, case.rounds) or any(len(each["agents"]) != case.clients for each in rounds):
            raise BenchError("the weights did not go up by 1 a round")
        # Peers' idle memory is taken before the job. Ours is taken after it too, to show what is not given back.
        time.sleep(3)
        report(
            list(accumulate(each["seconds"] for each in rounds)),
            peak.mb,
            idle,
            round_mb=(rounds[-2]["bytes_up"] + rounds[-2]["bytes_down"]) / 1e6,
            idle_after_job_mb=max(map(rss_mb, agents)),
        )


if __name__ == "__main__":
    main()
