"""The manual's pages, taken apart."""

import re

from support.installs import CHECKOUT

PAGES = sorted([*CHECKOUT.glob("*.md"), *CHECKOUT.glob("docs/**/*.md"), *CHECKOUT.glob("examples/**/*.md")])
_FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def read(page):
    return (CHECKOUT / page).read_text()


def blocks(text, language):
    return [code for named, code in _FENCED.findall(text) if named == language]


def prose(text):
    return _FENCED.sub("", text)


def headings(text):
    return re.findall(r"^#+ (.*)", prose(text), re.MULTILINE)


def section(text, heading):
    """Up to the next heading of any level."""
    rest = re.split(rf"^#+ {re.escape(heading)}\n", text, maxsplit=1, flags=re.MULTILINE)[1]
    return re.split(r"^##+ ", rest, maxsplit=1, flags=re.MULTILINE)[0]


def table(text):
    """The cells of the first table, without its header."""
    lines = re.search(r"(^\|.*\n)+", text, re.MULTILINE)[0].splitlines()[2:]
    return [[cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]] for line in lines]


def code_spans(text):
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose(text))]
