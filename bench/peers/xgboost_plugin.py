"""XGBoost's own federated plugin, with mutual TLS: `server SITES`, or `site SITES RANK HOST ROUNDS`."""

import json
import sys
import time

import numpy as np
import xgboost
import xgboost.federated

PORT = 9091
PARAMS = {"objective": "binary:logistic", "tree_method": "hist", "max_depth": 6, "eta": 0.1, "nthread": 1}


def site(sites: int, rank: int, host: str, rounds: int) -> None:
    rows = dict(np.load(f"site{rank}.npz"))
    with xgboost.collective.CommunicatorContext(
        dmlc_communicator="federated",
        federated_server_address=f"{host}:{PORT}",
        federated_world_size=sites,
        federated_rank=rank,
        federated_server_cert_path="ca.pem",
        federated_client_key_path="tls.key",
        federated_client_cert_path="tls.pem",
    ):
        # Also waits for the other sites, so the clock starts with all of them loaded.
        data = xgboost.DMatrix(rows["inputs"], rows["labels"])
        started = time.monotonic()
        booster = xgboost.train(PARAMS, data, rounds)
        seconds = time.monotonic() - started
    booster.save_model(f"plugin{rank}.json")
    print(json.dumps({"seconds": seconds}))


if sys.argv[1] == "server":
    keys = {"server_key_path": "tls.key", "server_cert_path": "tls.pem", "client_cert_path": "ca.pem"}
    xgboost.federated.run_federated_server(int(sys.argv[2]), PORT, **keys)
else:
    site(int(sys.argv[2]), int(sys.argv[3]), sys.argv[4], int(sys.argv[5]))
