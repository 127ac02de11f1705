"""Declare the arguments that several commands take, and act on them."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from msgspec.structs import asdict

from secure_fed.errors import InputError

if TYPE_CHECKING:
    from secure_fed.study.study import Study

StudyFile = Annotated[Path, typer.Argument(metavar="STUDY", help="The study's TOML file.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a key of the study. Repeatable."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Force = Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")]
Plugins = Annotated[
    list[str] | None,
    typer.Option("--plugin", metavar="NAME", help="Allow this installed entry point. Repeatable."),
]
Encoding = Annotated[
    str, typer.Option(metavar="NAME", help="Text files' encoding, such as cp1252.")
]
RunFolder = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder, or its model file.")]
DataFile = Annotated[Path, typer.Argument(metavar="DATA", help="A table, .npz file or folder.")]
AnalysisName = Annotated[
    str | None, typer.Option(metavar="NAME", help="Which of the run's [[analyses]] to use.")
]
Threshold = Annotated[
    float | None,
    typer.Option(metavar="P", help="The least risk that is called positive. [default: 0.5]"),
]


def study_from(path: Path, overrides: Overrides, **options: Any) -> "Study":
    """Load the STUDY argument with its `--set` options. `options` go to `load_study`."""
    from secure_fed.study.study import load_study, parse_overrides

    return load_study(path, parse_overrides(overrides or []), **options)


def epsilons_in(text: str) -> list[float]:
    """Parse the list that `--epsilon` takes."""
    try:
        return [float(word) for word in text.split(",")]
    except ValueError:
        raise InputError(f"--epsilon is {text!r}; write numbers like 1,3,8,inf") from None


def of_analysis(run: Path, name: AnalysisName) -> Path:
    """Return the folder of one of a run's analyses or, with no name, the run's own."""
    if name is None:
        return run
    from secure_fed.plan.model_file import analysis_folder

    return analysis_folder(run, name)


def print_json(record: object) -> None:
    """Print a record, and the records inside it, as `--json` does."""
    print(json.dumps(record, indent=2, default=asdict))
