"""Render a template as one HTML file, which loads no other file and runs no script."""

from functools import cache
from pathlib import Path

import jinja2

from secure_fed.storage import write_bytes
from secure_fed.text import sentence

REPORT_FILE = "report.html"


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("secure_fed.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["percent"] = lambda value: f"{value:.1%}"
    environment.filters["thousands"] = lambda value: f"{value:,}"
    environment.filters["sentence"] = sentence
    environment.tests["a"] = lambda block, kind: type(block).__name__ == kind
    return environment


def render(template: str, **values: object) -> str:
    """Return a template's HTML, in which these values are escaped."""
    return _environment().get_template(template).render(**values)


def write_page(template: str, path: Path, mode: int = 0o666, **values: object) -> None:
    """Render a template with these values, and write it to `path` with the permissions `mode`."""
    write_bytes(path, render(template, **values).encode(), mode)
