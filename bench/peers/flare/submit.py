"""Builds the job from FLARE's FedAvg recipe, tunes it and submits it."""

import argparse
import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nvflare.app_opt.pt.recipes.fedavg import FedAvgRecipe
from nvflare.client.config import ExchangeFormat
from nvflare.fuel.flare_api.flare_api import new_secure_session

from peers.app import CLIENTS, ROUNDS

POLL_S = 0.02  # The defaults are 2 s and 0.5 s. Below this, FLARE's fixed sleeps set the pace.
CHUNK_BYTES = 8 * 2**20  # Faster than the default of 2 MiB, and than sending tensors inline.


def export() -> Path:
    shutil.copy(Path(__file__).with_name("client.py"), "client.py")
    FedAvgRecipe(
        name="bench",
        model={"class_path": "peers.flare.server.Net"},
        min_clients=CLIENTS,
        num_rounds=ROUNDS,
        train_script="client.py",
        server_expected_format=ExchangeFormat.PYTORCH,
    ).export("job")
    return Path("job/bench").resolve()


@contextlib.contextmanager
def editing(path: Path) -> Iterator[dict[str, Any]]:
    config = json.loads(path.read_text())
    yield config
    path.write_text(json.dumps(config))


def configure(job: Path, plain_executor: bool) -> None:
    with editing(job / "app/config/config_fed_server.json") as server:
        server["components"].append({"id": "recorder", "path": "peers.flare.server.Recorder"})
        server["server"] = {"task_request_interval": POLL_S}
        server["workflows"][0]["args"]["task_check_period"] = POLL_S
        server["tensor_download_chunk_size"] = CHUNK_BYTES
    with editing(job / "app/config/config_fed_client.json") as client:
        client["tensor_download_chunk_size"] = CHUNK_BYTES
        if plain_executor:
            client["executors"][0]["executor"] = {"path": "peers.flare.executor.AddOne"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("admin_kit", type=Path)
    parser.add_argument("--plain-executor", action="store_true")
    args = parser.parse_args()
    job = export()
    configure(job, args.plain_executor)
    new_secure_session(args.admin_kit.name, str(args.admin_kit), timeout=30).submit_job(str(job))
    os._exit(0)  # The admin connection leaves threads behind.


if __name__ == "__main__":
    main()
