"""The tables of keys, against the schemas: nothing missing, nothing invented, and the same defaults."""

import pkgutil
import re
import tomllib

import pytest

import fedge
from fedge.job import Job
from fedge.method_names import METHODS, choose_method, method_class
from fedge.settings.built_in import BUILT_IN
from fedge.settings.job import Agents, Evaluate, ModelSettings, Train, Transfer
from fedge.settings.privacy import Demands, Privacy
from fedge.text import parse_duration
from fedge.trees.params import Parameters
from fedge.worker.policy import CodePolicy
from fedge_agent.config import Config as AgentConfig
from fedge_coordinator.config import Config as CoordinatorConfig
from support.installs import CHECKOUT
from support.manual import code_spans, read, section, table

SETTINGS = "docs/configuration.md"
JOB_TABLES = {"agents": Agents, "model": ModelSettings, "train": Train, "transfer": Transfer, "privacy": Privacy}
JOB_TABLES |= {"evaluate": Evaluate}
# A page, a heading, a schema, and those of its keys that have a table of their own.
REFERENCES = [
    (SETTINGS, "job.toml", Job, {*JOB_TABLES, "method", "params"}),
    *((SETTINGS, f"[{name}]", schema, ()) for name, schema in JOB_TABLES.items()),
    (SETTINGS, "agent.toml", AgentConfig, {*CodePolicy.model_fields, "privacy"}),
    (SETTINGS, "[privacy] on a device", Demands, ()),
    (SETTINGS, "coordinator.toml", CoordinatorConfig, CodePolicy.model_fields),
    (SETTINGS, "Which code runs", CodePolicy, ()),
    ("docs/tasks/trees.md", "`[method]`", Parameters, ()),
    *(
        (f"docs/tasks/{name}.md", "`[params]`", pkgutil.resolve_name(task.params), ())
        for name, task in BUILT_IN.items()
    ),
]
# Keys that a method inherits, or fills in itself, and refuses from job.toml.
REFUSED = {"scaffold": {"max_share": 0.5}, "gossip": {"max_share": 0.5, "matrix": [[0]], "names": ["a"]}}


def fields_of(schema):
    return {field.alias or name: field for name, field in schema.model_fields.items()}


def value_of(written):
    """Such as `"sgd"`, 1e-6 or 10 min. Words may follow one in backticks."""
    if re.fullmatch(r"\d+ (s|min|days)", written):
        return parse_duration(written.replace("days", "d"))
    return tomllib.loads(f"value = {(code_spans(written) or [written])[0]}")["value"]


def check_default(key, field, written):
    if field.is_required():
        assert written == "Required", key
    elif field.default is None or (field.default in ([], {}) and not written.startswith("`")):
        # The page says in words what happens then.
        assert written != "Required", key
    else:
        assert value_of(written) == (list(field.default) if type(field.default) is tuple else field.default), key


@pytest.mark.parametrize(("page", "heading", "schema", "elsewhere"), REFERENCES, ids=[str(r[:2]) for r in REFERENCES])
def test_a_table_has_its_schemas_keys_and_defaults(page, heading, schema, elsewhere):
    fields, listed = fields_of(schema), []
    for names, defaults, _ in table(section(read(page), heading)):
        keys = code_spans(names)
        if schema is Parameters and len(keys) == 2:
            assert schema(**{keys.pop(): 0.5}) == schema(**{keys[0]: 0.5}), f"{names} are not one key"
        each = re.split(r", (?![^\[]*\])", defaults)
        for key, written in zip(keys, each if len(each) == len(keys) > 1 else [defaults] * len(keys), strict=True):
            check_default(key, fields[key], written)
        listed += keys
    assert sorted(listed) == sorted(fields.keys() - set(elsewhere))


def test_every_method_is_listed_with_its_keys_and_defaults():
    rows = {name: row[2] for row in table(read("docs/methods.md")) for name in code_spans(row[0])}
    assert rows.keys() == METHODS.keys()
    del rows["trees"]
    for name, cell in rows.items():
        spans = code_spans(cell.replace("FedAvg's", rows["fedavg"]))
        written = dict(span.partition(" = ")[::2] for span in spans)
        fields = fields_of(method_class(name))
        assert written.keys() == fields.keys() - {"name", *REFUSED.get(name, ())}, name
        for key, default in written.items():
            assert (value_of(default) if default else None) == fields[key].default, f"{name}: {key}"
        for key, value in REFUSED.get(name, {}).items():
            with pytest.raises(ValueError, match=key):
                choose_method({"name": name, key: value}).check_job(Job(name="a", task="a:A", dataset="a", rounds=1))


def test_every_hook_of_a_task_is_listed():
    listed = {
        code_spans(row[0])[0].partition("(")[0]
        for row in table(section(read("docs/writing-a-task.md"), "`fedge.Task`"))
    }
    hooks = {name for name, value in vars(fedge.Task).items() if callable(value) and not name.startswith("_")}
    assert listed == hooks | {"new_tensors"}


def test_every_alert_is_listed():
    listed = [code_spans(row[0])[0] for row in table(section(read("docs/monitoring.md"), "Alerts"))]
    assert listed == re.findall(r"alert: (\w+)", read("deploy/monitoring/alerts.yml"))


def test_the_database_format_is_the_newest_migration():
    newest = max(path.name[:4] for path in CHECKOUT.glob("coordinator/**/migrations/versions/*.py"))
    assert ["Database", f"`{newest}`"] in [row[:2] for row in table(section(read("docs/architecture.md"), "Formats"))]
