"""A newcomer's mistakes that need no fleet: each gets one line, with the cause and the next step."""

import os
import sys

import pytest

import fedge
from fedge.command import run_app
from fedge.errors import BadInput
from fedge.job import parse_job
from fedge.methods.topology import read_csv
from fedge_admin import cli as admin
from fedge_admin.commands.local import datasets_for
from fedge_admin.job_files import read_job
from fedge_agent import cli as agent
from fedge_coordinator import cli as coordinator

APPS = {"fedge": admin.app, "fedge-agent": agent.app, "fedge-coordinator": coordinator.app}
JOB = 'name = "a"\ntask = "task:A"\ndataset = "d"\nrounds = 2\n'


@pytest.fixture
def typed(monkeypatch, capsys, tmp_path):
    """Runs a command line in this process, and gives its exit status and all that it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    # The parser then takes the command's name from sys.argv.
    monkeypatch.setattr(sys.modules["__main__"], "__package__", None)

    def type_in(line):
        monkeypatch.setattr(sys, "argv", line.split())
        with pytest.raises(SystemExit) as ended:
            run_app(APPS[sys.argv[0]])
        return ended.value.code or 0, "".join(capsys.readouterr())

    return type_in


@pytest.mark.parametrize(
    ("name", "start", "word"),
    [("fedge", "si", "simulate"), ("fedge-agent", "do", "doctor"), ("fedge-coordinator", "ba", "backup")],
)
def test_every_command_has_a_version_help_and_completion(typed, name, start, word):
    assert typed(f"{name} --version") == (0, f"{fedge.__version__}\n")
    page = typed(name)[1]
    assert page == typed(f"{name} --help")[1] and "--version" in page and "--install-completion" in page
    variable = f"_{name.upper().replace('-', '_')}_COMPLETE"
    os.environ |= {variable: "complete_bash", "COMP_WORDS": f"{name} {start}", "COMP_CWORD": "1"}
    assert typed(name)[1].split() == [word]


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("fedge submit my-job", "no such command 'submit'; did you mean `fedge job submit`?"),
        ("fedge job submit", "missing argument 'DIR'; see `fedge job submit --help`"),
        ("fedge job list --jsno", "--json"),
        ("fedge token create --uses many", "see `fedge token create --help`"),
        ("fedge model export a -o model.pt", "use -o model.safetensors"),
        ("fedge check nowhere", "`fedge new nowhere`"),
        ("fedge-coordinator init", "missing option '--host'"),
        ("fedge-agent run --metrics", "requires an argument"),
    ],
)
def test_a_wrong_command_line_gets_one_line(typed, line, advice):
    status, said = typed(line)
    assert status == 2 and said.startswith("error: ") and said.count("\n") == 1 and advice in said


@pytest.mark.parametrize(
    ("added", "advice"),
    [
        ("[train]\nlearning_rate = 0.1", "did you mean 'lr'?"),
        ("[train]\nseed = 1", "it belongs above the first [table]"),
        ("[train]\nepsilon = 4", "it belongs under [privacy]"),
        ("[train]\noptimizer = adam", "in straight quotes"),
        ("[train]\nlr: 0.1", "key = value"),
        ("[train]\nlr =\u00a00.1", "no-break space"),
        ("[train]\n[train]", "each [table] once"),
        ('[model]\nweights = "models\\my.safetensors"', "single quotes"),
    ],
)
def test_a_slip_in_a_settings_file_gets_advice(added, advice):
    with pytest.raises(BadInput) as refused:
        parse_job((JOB + added).encode())
    assert advice in str(refused.value)


def test_a_job_can_be_made_around_a_script_and_nothing_is_overwritten(typed, tmp_path):
    (tmp_path / "mine/data").mkdir(parents=True)
    (tmp_path / "mine/train.py").write_text("mine = 1")
    status, said = typed("fedge new mine")
    assert status == 0 and "digits=mine/sample-data" in said and not any((tmp_path / "mine/data").iterdir())
    assert read_job(tmp_path / "mine/train.py").job.name == "mine"
    assert typed("fedge new mine") == (2, "error: mine already has job.toml and task.py; give a new folder\n")


def test_a_row_of_totals_under_a_topology_is_named():
    with pytest.raises(BadInput, match=r"2 agents in its first line and 3 rows below; .* no totals"):
        read_csv(b",a,b\na,0,1\nb,1,0\nTotal,1,1\n", "links.csv", 1)


def test_a_path_alone_is_the_jobs_dataset(tmp_path):
    assert datasets_for("d", [str(tmp_path), f"more={tmp_path}"]) == {"d": tmp_path, "more": tmp_path}
    with pytest.raises(BadInput, match="give --dataset d=PATH"):
        datasets_for("d", [f"other={tmp_path}"])
