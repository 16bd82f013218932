"""The page's sections. Names, reasons and metrics come from other people, so all text is escaped."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path
from statistics import median
from typing import Any

from fedge import text
from fedge.methods.topology import in_order
from fedge_admin import curves
from fedge_admin.job_view import View, is_secret, privacy_line
from fedge_admin.output import cell
from fedge_admin.report import charts

_MOST_CURVES, _MOST_REJECTIONS, _MOST_COLUMNS = 24, 200, 8


def render(job: View) -> str:
    name, style = escape(job["name"]), Path(__file__).with_name("style.css").read_text()
    about = (
        f"job {job['id']}, {job['method']} on {job['dataset']}, submitted {job['submitted']} by {job['submitted_by']}"
    )
    parts = (_tiles, _curves) if is_secret(job) else (_tiles, _curves, _importance, _time, _agents, _rejections)
    sections = [part(job) for part in parts] if job["rounds"] else []
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{name}: fedge report</title><style>{style}</style></head>
<body><h1>{name}</h1><p><b>{escape(job["state"].capitalize())}:</b> {escape(job["reason"])}</p>
<p class="quiet">{escape(about)}</p>{"".join(f"<p>{escape(line)}</p>" for line in privacy_line(job))}
{"".join(sections) or "<p>No round has been committed yet.</p>"}
</body></html>
"""


def _tiles(job: View) -> str:
    summary, best = job["summary"], job["best"]
    tiles = {
        "rounds": f"{job['round']} of {job['total_rounds']}",
        **({f"best {job['metric']}, in round {best['round']}": cell(best["value"])} if best else {}),
        "time": text.duration(summary["seconds"]),
    }
    if not is_secret(job):
        tiles["agents"] = str(len(summary["agents"]))
        tiles |= {"sent by agents": text.size(summary["bytes_up"]), "sent to agents": text.size(summary["bytes_down"])}
    return f"<dl>{''.join(f'<div><dt>{escape(key)}</dt><dd>{value}</dd></div>' for key, value in tiles.items())}</dl>"


def _curves(job: View) -> str:
    earlier = job["summary"]["earlier_rounds"]
    records = [*({**each, "round": n} for n, each in enumerate(earlier, start=1 - len(earlier))), *job["rounds"]]
    lines: dict[str, dict[str, list[curves.Point]]] = defaultdict(dict)
    for name in list(dict.fromkeys(name for record in records for name in record["metrics"]))[:_MOST_CURVES]:
        if points := curves.series(records, name):
            lines[name.removeprefix("train_")]["training" if name.startswith("train_") else "test"] = points
    figures = [(name if len(both) > 1 or "test" in both else f"training {name}", both) for name, both in lines.items()]
    figures.append(("seconds a round", {"": [(record["round"], record["seconds"]) for record in job["rounds"]]}))
    marks = {"best": job["best"]["round"]} if job["best"] else {}
    notes = ["The dashed line is the best round."] * bool(marks)
    notes += [f"Rounds up to 0 are those of job {earlier[-1]['job']}, where the weights came from."] if earlier else []
    drawn = "".join(charts.curve(title, both, marks) for title, both in figures)
    return f'<h2>Curves</h2><p class="quiet">{escape(" ".join(notes))}</p><div class="curves">{drawn}</div>'


def _importance(job: View) -> str:
    shares = job["rounds"][-1].get("method", {}).get("importance", {})
    rows = [[escape(column), f"{share:.1%}"] for column, share in shares.items()]
    return f"<h2>Feature importance</h2>{_table('importance', ['column', 'share of all gain'], rows)}" if rows else ""


def _time(job: View) -> str:
    parts = list(enumerate(job["summary"]["time"].items()))
    total = sum(seconds for _, (_, seconds) in parts) or 1
    bar = "".join(f'<span class="c{n}" style="width:{seconds / total:.2%}"></span>' for n, (_, seconds) in parts)
    legend = "".join(
        f'<span class="c{n}">■ {escape(name.replace("_", " "))}: {text.duration(seconds)}</span>'
        for n, (name, seconds) in parts
    )
    return f'<h2>Where the time went</h2><div class="bar">{bar}</div><p class="legend">{legend}</p>'


def _agents(job: View) -> str:
    counted, missed, seconds = (defaultdict[str, list[Any]](list) for _ in range(3))
    latest: dict[str, dict[str, Any]] = defaultdict(dict)
    for record in job["rounds"]:
        for agent in record["agents"]:
            counted[agent].append(record["round"])
            seconds[agent] += [site["seconds"]] if "seconds" in (site := record["sites"].get(agent, {})) else []
        for agent in {each["agent"] for each in record["rejected"]}.difference(record["agents"]):
            missed[agent].append(record["round"])
        for agent, site in record["sites"].items():
            latest[agent] |= {**site["metrics"], **({"samples": site["samples"]} if "samples" in site else {})}
        for agent, contacts in record.get("method", {}).get("contacts", {}).items():
            latest[agent]["contacts"] = contacts
    reported = dict.fromkeys(name for values in latest.values() for name in values)
    columns = sorted(reported, key=lambda name: name not in ("samples", "contacts", job["metric"]))[:_MOST_COLUMNS]
    rows = []
    for agent in in_order({*latest, *missed, *counted}):
        times = [text.duration(pick(seconds[agent])) if seconds[agent] else "-" for pick in (median, max)]
        figures = [len(counted[agent]), len(missed[agent]), *times, *map(latest[agent].get, columns)]
        strip = charts.strip(counted[agent], missed[agent], job["round"])
        rows.append([escape(agent), strip, *(escape(cell(figure)) for figure in figures)])
    headings = ["agent", f"rounds 1 to {job['round']}", "counted", "missed", "median training", "longest", *columns]
    note = "Blue: its update counted. Red: it was invited and did not count. Metrics are each agent's latest."
    return f'<h2>Agents</h2><p class="quiet">{note}</p>{_table("agents", headings, rows)}'


def _rejections(job: View) -> str:
    every = [
        (record["round"], each["agent"], each["reason"]) for record in job["rounds"] for each in record["rejected"]
    ]
    rows = [[escape(cell(value)) for value in row] for row in every[-_MOST_REJECTIONS:]]
    note = f'<p class="quiet">The last {len(rows)} of {len(every)}.</p>' * (len(rows) < len(every))
    return f"<h2>Left out</h2>{note}{_table('reasons', ['round', 'agent', 'reason'], rows)}" if rows else ""


def _table(kind: str, headings: Iterable[str], rows: Iterable[Sequence[str]]) -> str:
    """`rows` hold markup."""
    head = "".join(f"<th>{escape(heading)}</th>" for heading in headings)
    body = "".join(f"<tr>{''.join(f'<td>{value}</td>' for value in row)}</tr>" for row in rows)
    return f'<div class="wide"><table class="{kind}"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>'
