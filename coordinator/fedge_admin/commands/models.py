"""`fedge model`."""

from fedge.command import AsJson, new_app
from fedge_admin.commands.export import export
from fedge_admin.commands.remote import connect
from fedge_admin.output import emit, table
from fedge_admin.profile import ProfileOption

app = new_app("List and export trained models.")


@app.command("list")
def list_models(as_json: AsJson = False, _: ProfileOption = None) -> None:
    """Each job's latest model, and its best round."""
    columns = ["name", "job", "round", "best", "metrics"]
    emit(connect().call("ListModels"), as_json, lambda models: table(models, columns, "No models yet."))


app.command()(export)
