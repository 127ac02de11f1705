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
RunFolder = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder, or its model file.")]
DataFile = Annotated[Path, typer.Argument(metavar="DATA", help="A table, .npz file or folder.")]
Threshold = Annotated[
    float | None,
    typer.Option(metavar="P", help="The least risk that is called positive. [default: 0.5]"),
]
