"""Every link, command, option and snippet in the manual is real."""

import importlib
import re
import shlex
import subprocess
import tomllib
from importlib.metadata import distribution

import pytest
import typer.main

from fedge.job import Job
from fedge.settings.schema import validate
from fedge_agent.config import Config as AgentConfig
from fedge_coordinator.config import Config as CoordinatorConfig
from support.installs import CHECKOUT
from support.manual import PAGES, blocks, code_spans, headings, prose, read

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(CHECKOUT)))
# Options of other programs, where a page names one by itself.
FOREIGN_OPTIONS = {"--node-config"}


@pytest.fixture(scope="module")
def programs():
    commands = {point.name: point.module for point in distribution("fedge").entry_points}
    return {name: typer.main.get_command(importlib.import_module(module).app) for name, module in commands.items()}


def options_of(command):
    return {"--help", "--version", *(name for parameter in command.params for name in parameter.opts)}


def all_under(command):
    return [command, *(each for child in getattr(command, "commands", {}).values() for each in all_under(child))]


def installer_options():
    return set(re.findall(r"^  (--\w+)", read("deploy/install"), re.MULTILINE))


def links_in(page):
    targets = re.findall(r"\]\(([^)]+)\)", prose(read(page)))
    parts = (target.partition("#") for target in targets if not target.startswith("https://"))
    return [((page.parent / path).resolve() if path else page, anchor) for path, _, anchor in parts]


@each_page
def test_links_and_anchors_resolve(page):
    for path, anchor in links_in(page):
        assert path.exists() and path.is_relative_to(CHECKOUT), path
        if anchor:
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings(read(path))]
            assert anchor in anchors, f"{path.name} has no #{anchor}"


def test_the_readme_leads_to_every_page():
    readme = CHECKOUT / "README.md"
    assert set(PAGES) <= {readme, *(path for path, _ in links_in(readme))}


@each_page
def test_commands_and_options_exist(page, programs):
    text = read(page)
    anywhere = {name for program in programs.values() for each in all_under(program) for name in options_of(each)}
    lines = [line for language in ("sh", "") for block in blocks(text, language) for line in block.splitlines()]
    for line in [*lines, *code_spans(text)]:
        line = re.sub(r"^(\$ )?(sudo )?", "", line)
        if re.match(r"--\w", line):
            assert line.split()[0] in anywhere | installer_options() | FOREIGN_OPTIONS, line
        elif re.match(r"make [a-z]", line):
            assert f"\n{line.split()[1]}:" in read("Makefile"), line
        elif re.match(r"(fedge|fedge-agent|fedge-coordinator|deploy/install) ", line):
            program, *words = shlex.split(line, comments=True)
            allowed = set()
            if program == "deploy/install":
                program, words = f"fedge-{words[0]}", [{"agent": "join", "coordinator": "init"}[words[0]], *words[1:]]
                allowed = installer_options()
            command = programs[program]
            while hasattr(command, "commands") and words and not words[0].startswith("-"):
                assert words[0] in command.commands, line
                command = command.commands[words.pop(0)]
            assert {word for word in words if re.match(r"--?[a-z]", word)} <= allowed | options_of(command), line


@each_page
def test_files_that_are_named_exist(page):
    named = re.findall(
        r"(?<![\w/.-])(?:agent|bench|coordinator|core|deploy|docs|examples|proto|tests)/[\w/.-]*\w", read(page)
    )
    assert [path for path in named if not (CHECKOUT / path).exists()] == []


def test_the_architecture_names_real_source_files():
    sources = [path.as_posix() for top in ("core", "agent", "coordinator") for path in (CHECKOUT / top).rglob("*.py")]
    named = [span for span in code_spans(read("docs/architecture.md")) if span.endswith(".py")]
    assert named and [name for name in named if not any(path.endswith(f"/{name}") for path in sources)] == []


@each_page
def test_snippets_load(page):
    for code in blocks(read(page), "python"):
        compile(code, page.name, "exec")
    for code in blocks(read(page), "sh"):
        subprocess.run(["bash", "-n"], input=code, text=True, check=True)
    for code in blocks(read(page), "toml"):
        values = tomllib.loads(code)
        if "coordinator.toml" in code:
            schema, rest = CoordinatorConfig, {"hosts": ["localhost"]}
        elif "agent.toml" in code:
            schema, rest = AgentConfig, {"datasets": dict.fromkeys(values.get("remote", ()), "/data")}
        else:
            task = page.stem if page.stem in ("images", "reid") else "task:Mine"
            schema, rest = Job, {"name": "job", "task": task, "dataset": "data", "rounds": 1}
        validate(schema, rest | values, page.name)


@each_page
def test_keys_in_running_text_exist(page):
    for span in code_spans(read(page)):
        if match := re.match(r"\[(agents|model|train|transfer|privacy|evaluate)\] (\w+)", span):
            assert match[2] in Job.model_fields[match[1]].annotation.model_fields, span
