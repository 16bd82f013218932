"""job.toml, agent.toml, and the owner's limits."""

from datetime import datetime

import numpy as np
import pytest

from fedge import facts
from fedge.errors import BadInput, FedgeError
from fedge.job import parse_job
from fedge.text import parse_duration, printable
from fedge.worker import policy
from fedge_agent import limits
from fedge_agent.budget import OverBudget
from fedge_agent.config import Config
from fedge_coordinator import config

REQUIRED = 'name = "j"\ntask = "task:T"\ndataset = "d"\nrounds = 2\n'


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (REQUIRED + "[train]\nbatchsize = 8", "train: unknown key 'batchsize'; did you mean 'batch_size'?"),
        (REQUIRED + "lr = 0.1", "it belongs under [train]"),
        (REQUIRED + "[Agents]", "did you mean 'agents'?"),
        (REQUIRED + "[method]\nname = 'fedavrg'", "did you mean 'fedavg'?"),
        (REQUIRED + "[agents]\nmin = 3\nper_round = 2", "no round could count"),
        (REQUIRED + "[agents]\ngrace = 'soon'", "agents.grace: 'soon' is not a duration"),
        (REQUIRED + "[train]\nepochs = true", "epochs must be a number"),
        (REQUIRED + "[train]\nlr = nan", "train.lr"),
        (REQUIRED + "[train]\nepochs = 1\nsteps = 5", "not both"),
        (REQUIRED + "x = " + "[" * 5000, "not valid TOML"),
        (REQUIRED.replace("rounds = 2", ""), "rounds is required"),
        (REQUIRED.replace('"d"', '"/data/x"'), "dataset: '/data/x' is not a valid name"),
        (REQUIRED.replace("task:T", "task.py"), "is not module:Class"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_mistake_in_job_toml_is_named(text, words):
    with pytest.raises(BadInput) as caught:
        parse_job(text.encode())
    assert words in str(caught.value)


def test_job_toml_as_windows_saves_it():
    text = REQUIRED + "[train]\noptimizer = 'Adam'\n[agents]\ndeadline = '1h 30m'\n"
    job = parse_job(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert (job.train.optimizer, job.agents.deadline, job.agents.min) == ("adam", 5400, 2)


def test_durations_and_control_characters():
    assert [parse_duration(text) for text in ("90", "1.5m", "2 H", "7d", "250ms")] == [90, 90, 7200, 604800, 0.25]
    assert printable("a\x1b[2J\r\u202eé\n") == "a\\x1b[2J\\r\\u202eé\n"


def test_only_loopback_names_listen_on_loopback_only():
    assert config.Config(hosts=["localhost", "127.0.0.2"]).interfaces == ["127.0.0.1", "127.0.0.2"]
    assert config.Config(hosts=["localhost", "fl.example"]).interfaces == ["::"]


def test_facts_pool_by_their_kind():
    a = {"classes": {3, 1}, "names": ["x"], "rows": 2, "sums": np.array([[1, 2]]), "unit": "mm", "only": 1.5}
    b = {"classes": {2, 3}, "names": ["w"], "rows": 5, "sums": np.array([[10, 20]]), "unit": "mm"}
    pooled = facts.decode(facts.pool({"a": facts.encode(a), "b": facts.encode(b), "c": None}))
    assert pooled == {
        "classes": [1, 2, 3],
        "names": ["w", "x"],
        "rows": 7,
        "sums": [[11, 22]],
        "unit": "mm",
        "only": 1.5,
    }
    with pytest.raises(FedgeError, match=r"\['sums'\] cannot be pooled: a and b"):
        facts.pool({"a": facts.encode(a), "b": facts.encode({"sums": [1.0]})})
    with pytest.raises(FedgeError, match="labels or counts"):
        facts.encode({"classes": [0, 1]})


@pytest.mark.parametrize(("hour", "works"), [(21, False), (22, True), (3, True), (6, False), (12, True)])
def test_hours_may_pass_midnight(tmp_path, hour, works):
    watch, settings = limits.Limits(tmp_path / "usage"), Config(hours=["22:00-06:00", "12 - 13"])
    watch.look(settings, datetime(2030, 1, 1, hour))
    assert (not watch.sits_out(settings)) == works


def test_battery_and_heat(tmp_path, monkeypatch):
    watch, settings, held = limits.Limits(tmp_path / "usage"), Config(mains_only=True, max_temperature=70), []
    monkeypatch.setattr(limits, "is_on_battery", lambda: True)
    for degrees in (69, 71, 67, 64):
        monkeypatch.setattr(limits, "hottest", lambda degrees=degrees: degrees)
        watch.look(settings, datetime.now())
        held.append(bool(watch.too_hot))
    assert held == [False, True, True, False] and watch.forbids == "on battery power"


def test_the_byte_budget_starts_afresh_each_day(tmp_path):
    watch, settings = limits.Limits(tmp_path / "usage"), Config(daily_bytes="1kB")
    watch.look(settings, datetime.now())
    watch.budget.spend(600)
    watch.budget.reserve("one", 300)
    with pytest.raises(OverBudget, match="too little left"):
        watch.budget.reserve("another", 101)
    assert not watch.sits_out(settings)
    watch.budget.spend(400)
    assert watch.sits_out(settings)
    watch.look(settings, datetime(2100, 1, 1))
    assert not watch.sits_out(settings)


def test_a_kernel_with_no_sandbox_runs_only_approved_code_unless_the_owner_says(tmp_path, monkeypatch):
    monkeypatch.setattr(policy, "landlock_version", lambda: 0)
    job = ("task:T", "a" * 64, tmp_path, "fedge-agent")
    assert "no Landlock" in Config().refusal(*job) and Config(sandbox=False).refusal(*job) is None
    policy.approve(tmp_path, "A" * 64)
    assert Config().refusal(*job) is None and Config(code="builtin").refusal(*job)
