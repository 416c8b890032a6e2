"""The manual against the program: its links resolve, and its command lines parse."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import click
import pytest

from lidarseg.cli.main import lidarseg

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def list_anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@for_each_page
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        assert not anchor or anchor in list_anchors(linked), f"{target}#{anchor}"


@for_each_page
def test_command_lines_parse(page):
    code = "\n".join(re.findall(r"^```sh\n[^`]*|^    .*", page.read_text(), re.MULTILINE)).replace("\\\n", "")
    for line in re.findall(r"(?:^ *|\| )lidarseg ([a-z][^|>\n]*)", code, re.MULTILINE):
        words, command = shlex.split(line, comments=True), lidarseg
        while isinstance(command, click.Group):
            command = command.get_command(click.Context(command), words.pop(0))
        assert command.make_context(command.name, words).params, line


def test_the_command_reference_is_current():
    generated = subprocess.run([sys.executable, ROOT / ".ci/reference.py"], capture_output=True, text=True, check=True)
    assert generated.stdout == (ROOT / "docs/commands.md").read_text(), "run `make docs`"
