"""Render a template to one file that loads nothing and runs nothing."""

import base64
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2

from secure_fed.storage import write_bytes

if TYPE_CHECKING:
    from matplotlib.figure import Figure

COLOURS = ("#1f6fb2", "#d9730d", "#6b7280", "#2e8b57", "#8e44ad")

_STYLE: dict[Any, object] = {
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": f"cycler(color={list(COLOURS)})",
    "legend.frameon": False,
    "text.parse_math": False,  # a class called $x$ is a name
    "svg.fonttype": "none",  # the browser's fonts cover more scripts than matplotlib's
    "font.family": "sans-serif",
}


@contextmanager
def plotting() -> Iterator[None]:
    import matplotlib  # an audit's page has no plot, and the light distribution no matplotlib

    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def embed(figure: "Figure") -> str:
    """The figure as the `src` of an image."""
    buffer = io.BytesIO()
    figure.savefig(
        buffer, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
    )
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()


def write_page(template: str, path: Path, mode: int = 0o666, **values: object) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("secure_fed.app.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["percent"] = lambda value: f"{value:.1%}"
    environment.filters["thousands"] = lambda value: f"{value:,}"
    write_bytes(path, environment.get_template(template).render(**values).encode(), mode)
