"""Arguments that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

StudyFile = Annotated[Path, typer.Argument(metavar="STUDY", help="The study's TOML file.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a key of the study. Repeatable."),
]
Force = Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")]
Plugins = Annotated[
    list[str] | None,
    typer.Option("--plugin", metavar="NAME", help="Allow this installed entry point. Repeatable."),
]
Encoding = Annotated[str, typer.Option(metavar="NAME", help="Of text files, such as cp1252.")]
