"""The HTML report and the terminal's curves."""

import json
import re
import shutil
import subprocess
from html import unescape

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedge_admin import curves, job_view
from fedge_admin.report.page import render
from fedge_coordinator.rounds.summary import summarise

MARKUP = '"><img src=x><script>document.title="taken"</script>'


def make_job(losses):
    def record(number, loss):
        agents = ["pi-10", "pi-2"][: 1 if number == 2 else 2]
        metrics = {"train_loss": loss, "accuracy": number / len(losses), MARKUP: 1.0}
        return {
            "round": number,
            "seconds": 2.0,
            "agents": agents,
            "rejected": [{"agent": "pi-2", "reason": MARKUP}] * (number == 2),
            "metrics": metrics,
            "bytes_up": 100,
            "bytes_down": 200,
            "time": {"training": 1.5, "transfer_and_waiting": 0.5},
            "sites": {agent: {"samples": 7, "seconds": float(number), "metrics": metrics} for agent in agents},
        }

    rounds = [record(number, loss) for number, loss in enumerate(losses, start=1)]
    texts = dict.fromkeys(["id", "name", "reason", "method", "dataset", "hash", "submitted", "submitted_by"], MARKUP)
    figures = {"round": len(rounds), "total_rounds": 9, "best": {"round": 1, "value": 0.5}, "metric": "accuracy"}
    return {**texts, **figures, "state": "completed", "rounds": rounds, "summary": summarise(rounds)}


# Runs beside the page, in a frame of each width, and reports what the browser made of it.
PROBE = """<iframe src="report.html" width="%d" onload="
const page = this.contentDocument, all = selector => [...page.querySelectorAll(selector)];
document.querySelector('pre').textContent = JSON.stringify({
  title: page.title, foreign: all('img, script, link').length,
  overflows: page.documentElement.scrollWidth > page.documentElement.clientWidth,
  curves: all('polyline').map(line => line.getBoundingClientRect().width > 100),
  rows: all('tbody tr').map(row => [...row.cells].map(cell => cell.textContent)),
})"></iframe><pre></pre>"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
@pytest.mark.parametrize("width", [pytest.param(1200, marks=pytest.mark.slow), 375])
def test_the_page_in_chromium(tmp_path, width):
    (tmp_path / "report.html").write_text(render(make_job([3, 2, None, 1])))
    (tmp_path / "probe.html").write_text(PROBE % width)
    # Its own sandbox cannot start as root, and it is to look up no host.
    options = ["--headless", "--no-sandbox", "--allow-file-access-from-files", "--host-resolver-rules=MAP * ~NOTFOUND"]
    command = ["chromium", *options, f"--user-data-dir={tmp_path}/profile", "--dump-dom", tmp_path / "probe.html"]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    seen = json.loads(unescape(re.search("<pre>(.*)</pre>", dom)[1]))
    assert seen["title"] == f"{MARKUP}: fedge report" and not seen["foreign"] and not seen["overflows"]
    assert seen["curves"] == [True] * 4
    assert [row[:6] for row in seen["rows"]] == [
        ["pi-2", "", "3", "1", "3 s", "4 s"],
        ["pi-10", "", "4", "0", "2.5 s", "4 s"],
        ["2", "pi-2", MARKUP],
    ]


@given(st.lists(st.none() | st.floats(allow_nan=False, allow_infinity=False), max_size=8))
def test_any_losses_can_be_shown(losses):
    job = make_job(losses)
    page = render(job)
    assert "<script" not in page and not re.search(r'[", M](nan|inf)\b', page)
    assert all(len(line) <= 80 for line in curves.plot_job(job).splitlines())
    assert f"{len(losses)} of 9 rounds" in job_view.describe(job)


def test_a_long_job_s_page_stays_small_and_keeps_its_spike():
    losses = [1.0] * 20_000
    losses[12_345] = 77.0
    assert len(render(make_job(losses))) < 100_000
    assert (12_346, 77.0) in curves.thinned(list(enumerate(losses, start=1)), 100)


def test_the_terminal_s_curves_run_from_corner_to_corner():
    title, top, *_, bottom, axis = curves.plot_job(make_job([4.0, 3.0, 2.0, 1.0])).splitlines()
    assert title.split() == ["train_loss", "accuracy"] and axis.split() == ["round", "1", "4"] * 2
    assert re.match(r" +4│[^⠀]+⠀+ +1│⠀+[^⠀]+$", top) and re.match(r" +1│⠀+[^⠀]+ +0.25│[^⠀]+⠀+$", bottom)
