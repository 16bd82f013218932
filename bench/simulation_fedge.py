"""fedge's simulator, with its default pool and training loop. This file is also the job's task."""

import shutil
from itertools import accumulate
from pathlib import Path

from torch.utils.data import TensorDataset

import fedge
import simulation_work as work


class Mlp(fedge.Task):
    def model(self):
        return work.mlp()

    def dataset(self, path, split):
        return TensorDataset(*work.fashion(split)) if split == "train" else None


def main() -> None:
    import tomli_w
    from safetensors.torch import load_file

    from fedge_admin.simulation import simulate

    agents, per_round, rounds = work.case()
    job = {
        "name": "bench",
        "task": "simulation_fedge:Mlp",
        "dataset": "fashion",
        "rounds": rounds,
        "agents": {"per_round": per_round},
        "train": {"batch_size": work.BATCH, "lr": work.LR},
        "evaluate": {"every": 0},
    }
    Path("job").mkdir()
    Path("job/job.toml").write_text(tomli_w.dumps(job))
    for file in (__file__, work.__file__):
        shutil.copy(file, "job")
    result = simulate("job", work.SOURCE, agents=agents, device="cpu", out="out")
    assert result["state"] == "completed", result["reason"]
    model = work.mlp()
    model.load_state_dict(load_file("out/model.safetensors"))
    work.report(list(accumulate(record["seconds"] for record in result["rounds"])), model)


if __name__ == "__main__":
    main()
