"""`secure-fed-light`, the command of the light distribution, which has only `audit`."""

from importlib.metadata import version
from typing import Annotated

import typer

from secure_fed.app import cli
from secure_fed.app.examples import add_examples
from secure_fed.app.review.commands import audit

app = typer.Typer(**cli.STYLE)
app.command()(audit)
add_examples(app, "secure-fed-light")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"secure-fed-light {version('secure-fed-light')}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Audit a run. The other commands are those of secure-fed, the full distribution."""


def main() -> None:
    """The console script."""
    cli.main(app, "secure-fed-light")
