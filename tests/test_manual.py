"""The manual's links resolve, and it names every configuration key and command."""

import re
import typing
from pathlib import Path

import typer

from edge.cli.app import app
from edge.config import DaemonConfig
from engines.results import Reason

ROOT = Path(__file__).parents[1]
MANUAL_PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def list_anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text(encoding="utf-8"))
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def iterate_configuration_keys(annotation):
    for name, field in getattr(annotation, "model_fields", {}).items():
        yield name
        yield from iterate_configuration_keys(field.annotation)
    for member in typing.get_args(annotation):
        yield from iterate_configuration_keys(member)


def iterate_command_names(group):
    for name, command in getattr(group, "commands", {}).items():
        yield name
        yield from iterate_command_names(command)


def test_links_and_anchors_resolve():
    broken_links = []
    for page in [*MANUAL_PAGES, ROOT / "CHANGELOG.md"]:
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text(encoding="utf-8")):
            filename, _, anchor = link.partition("#")
            target = page.parent / (filename or page.name)
            if not target.exists() or (anchor and anchor not in list_anchors(target)):
                broken_links.append(f"{page.name}: {link}")
    assert not broken_links, "\n".join(broken_links)


def test_every_key_command_and_reason_appears_as_code():
    text = "\n".join(page.read_text(encoding="utf-8") for page in MANUAL_PAGES)
    code = " ".join(re.findall(r"(?s)```.*?```|`[^`]+`", text))
    expected_names = {
        *iterate_configuration_keys(DaemonConfig),
        *iterate_command_names(typer.main.get_command(app)),
        *(reason.value for reason in Reason),
    }
    assert expected_names - set(re.findall(r"[\w-]+", code)) == set()
