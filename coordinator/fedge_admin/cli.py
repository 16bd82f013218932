"""The `fedge` command: its subcommands put together."""

import gc

from fedge.command import Version, new_app, run_app
from fedge_admin import profile
from fedge_admin.commands import jobs, local, members, models, simulate

app = new_app("Federated learning for real fleets of edge devices.", top_level=True)


@app.callback()
def choose_profile(file: profile.ProfileOption = None, version: Version = False) -> None:
    pass


for command in (local.demo, local.new, local.check, simulate.simulate, members.login, members.renew, members.audit):
    app.command()(command)
for name, group in {
    "job": jobs.app,
    "model": models.app,
    "agent": members.agents,
    "token": members.tokens,
    "person": members.people,
}.items():
    app.add_typer(group, name=name)


def main() -> None:
    # A long job's rounds are a million objects, which the default would go through again and again as they are read.
    gc.set_threshold(100_000)
    run_app(app)
