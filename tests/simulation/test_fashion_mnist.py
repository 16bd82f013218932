"""The example, from real agents to onnxruntime."""

import gzip
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "fashion_mnist"
SOURCE = Path("/usr/share/datasets/fashion-mnist")


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.skipif(not SOURCE.exists(), reason="Debian's dataset-fashion-mnist is not installed")
def test_four_real_agents_reach_88_percent(fleet, tmp_path):
    assert len((EXAMPLE / "task.py").read_text().splitlines()) <= 30
    subprocess.run([sys.executable, EXAMPLE / "prepare.py", tmp_path / "fashion"], check=True)
    agents = [f"pi-{number}" for number in range(1, 5)]
    for agent in agents:
        fleet.enrol(agent, {"fashion": tmp_path / "fashion" / agent}, threads=1)
        fleet.start(agent)
    fleet.wait_until_online(*agents)
    job = fleet.json("job", "submit", EXAMPLE, "--wait")
    assert all(record["agents"] == agents for record in job["rounds"])
    fleet.fedge("model", "export", job["id"], "--round", "last", "-o", tmp_path / "model.onnx")
    images = np.frombuffer(gzip.decompress((SOURCE / "t10k-images-idx3-ubyte.gz").read_bytes())[16:], np.uint8)
    labels = np.frombuffer(gzip.decompress((SOURCE / "t10k-labels-idx1-ubyte.gz").read_bytes())[8:], np.uint8)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    [scores] = session.run(None, {"input": images.reshape(-1, 1, 28, 28).astype(np.float32) / 255})
    print(f"accuracy {(accuracy := (scores.argmax(1) == labels).mean()):.2%}")
    assert accuracy >= 0.88
