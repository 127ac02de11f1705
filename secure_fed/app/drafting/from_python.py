"""`draft` does for DataFrames, arrays and paths what `secure-fed init` does for files."""

import inspect
import logging
import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from secure_fed.app.drafting.draft import draft_study, site_names
from secure_fed.data.data_copy import DataCopy
from secure_fed.data.python_objects import is_in_memory
from secure_fed.errors import InputError
from secure_fed.plan.analysis import Analysis
from secure_fed.plan.registry import find_method
from secure_fed.study.in_memory import is_source
from secure_fed.study.study import Study

_VALUES = "regression|multilabel|survival|segmentation|images|signals|embeddings"
_OPTION = re.compile(rf"(?<![\w'-])--([a-z]+(?:-[a-z]+)*)( (?:{_VALUES})\b)?")
_WIDE = 100  # an array with this many columns and no gaps holds embeddings or signals
_LISTS = ("label", "event", "censored", "leave_out")

log = logging.getLogger("secure_fed")


def draft(
    sites: Mapping[str, Any] | Sequence[Any],
    target: Any = None,
    *,
    evaluation: Any = None,
    out: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Study:
    """Draft a study from the sites' data, with the same guesses and questions as `init`.

    Each guess is logged as a warning, for you to check. A party's data is a DataFrame, a pair
    `(X, y)` or a path. The target may also be an `X` with no labels.

    Args:
        sites: Each site's data, by its name or in a list. Give three or more.
        target: The target's data, if there is a target.
        evaluation: Labelled rows to score the model on. Nothing is drafted from them.
        out: A file to write the commented study to. It has no path for data that is in memory.
        **options: The options of `secure-fed init`, with underscores for hyphens: `label`, `task`,
            `time`, `event`, `patient`, `leave_out`, `epsilon`, `method`, `force` and the others.
            One that `init` takes several times may be a list. `kind` may also be "table".

    Returns:
        The study, which holds a copy of any data that was in memory.

    Raises:
        InputError: If the data or an option is at fault, or if the data cannot settle a choice.
            The message then names the option that does.

    Examples:
        >>> import numpy as np, secure_fed
        >>> rng = np.random.default_rng(0)
        >>> sites = {name: (rng.normal(size=(95, 3)), rng.integers(2, size=95)) for name in "abc"}
        >>> study = secure_fed.draft(sites, method="fedavg")
        >>> study["data.classes"], list(study["data.columns"]), study["sites.a.rows"]
        (['0', '1'], ['column_0', 'column_1', 'column_2'], 100)
    """
    options = _checked(options)
    given = {name: _source(data, name) for name, data in _by_name(sites).items()}
    parties = [*given.values(), *([] if target is None else [_source(target, "target")])]
    paths = _files(parties, options)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "study.toml") if out is None else Path(out)
        try:
            remarks = draft_study(
                paths[: len(given)],
                None if target is None else paths[-1],
                options.pop("label", None),
                file,
                names=list(given),
                **options,
            )
        except InputError as error:
            raise InputError(*map(_in_python, error.problems)) from None
        keys: dict[str, Any] = {f'sites."{name}".path': data for name, data in given.items()}
        keys |= {} if target is None else {"target.path": parties[-1]}
        if evaluation is not None:
            keys |= {
                "evaluation.path": _source(evaluation, "evaluation"),
                "evaluation.holdout": 0.0,
            }
        study = Study.load(file, keys)
    for remark in remarks:
        log.warning("Note: %s.", _in_python(remark))
    return study


def _checked(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options as the command line would give them."""
    known = [
        *inspect.signature(draft_study).parameters.keys() - {"sites", "target", "out", "names"}
    ]
    for name in options.keys() - known:
        raise InputError(f"draft has no option {name}; use one of {', '.join(sorted(known))}")
    found = {name: value for name, value in options.items() if value is not None}
    for name, value in found.items():
        if is_in_memory(value):
            raise InputError(f"{name}= is an array or a DataFrame; give a name, a value or a list")
        if name in _LISTS:
            found[name] = list(map(str, value if isinstance(value, list | tuple) else [value]))
        elif name == "encoder":
            found[name] = str(value)
        elif name == "ranges":
            found[name] = Path(value)
    return found


def _by_name(sites: Any) -> Mapping[str, Any]:
    if isinstance(sites, Mapping):
        return {str(name): data for name, data in sites.items()}
    if not isinstance(sites, list | tuple):
        raise InputError(
            f"sites is a {type(sites).__name__}; give each site's data in a dictionary, such as "
            'dict(list(frame.groupby("hospital"))), or in a list'
        )
    paths = (
        Path(data) if isinstance(data, str | os.PathLike) else Path(f"site-{number}")
        for number, data in enumerate(sites, 1)
    )
    return dict(zip(site_names(list(paths)), sites, strict=True))


def _source(data: Any, party: str) -> Path | DataCopy:
    if isinstance(data, str | os.PathLike):
        return Path(data).expanduser()
    if not is_source(data):
        raise InputError(f"{party} is a {type(data).__name__}; give a DataFrame, (X, y) or a path")
    return DataCopy.of(data, party)


def _files(parties: Sequence[Path | DataCopy], options: dict[str, Any]) -> list[Path]:
    """Return the file that each party's data stands for."""
    split = [p if isinstance(p, Path) else p.split(options.get("patient")) for p in parties]
    if options.get("kind") == "table":
        del options["kind"]
    elif not _are_tables(parties, options):
        label = next(iter(options.get("label", ())), None)
        return [p if isinstance(p, Path) else p.as_arrays(label) for p in split]
    labels = _label_columns(split, options)
    if any(isinstance(party, DataCopy) and party.is_text for party in split):
        options.setdefault("text", "text")
    names = [options["text"]] if "text" in options else None
    return [p if isinstance(p, Path) else p.as_table(names, labels) for p in split]


def _are_tables(parties: Sequence[Path | DataCopy], options: Mapping[str, Any]) -> bool:
    """Guess whether arrays are tables. For the others, `init` guesses as for an `.npz` file."""
    copies = [party for party in parties if isinstance(party, DataCopy)]
    arrays = [each.x for each in copies if isinstance(each.x, np.ndarray)]
    if len(arrays) < len(copies) or any(x.dtype.kind not in "buif" for x in arrays):
        return True
    if "kind" in options or any(x.ndim > 2 for x in arrays):
        return False
    is_analysis = "method" in options and isinstance(find_method(options["method"]), Analysis)
    return is_analysis or any(x[0:1].size < _WIDE or np.isnan(x).any() for x in arrays)


def _label_columns(parties: Sequence[Path | DataCopy], options: dict[str, Any]) -> list[str]:
    """Return the columns that a table gets for `y`, and name them in `options`."""
    copies = (party for party in parties if isinstance(party, DataCopy))
    first = next((each for each in copies if each.y is not None), None)
    if first is None or first.y is None:
        return []
    width = first.y.shape[1] if len(first.y.shape) > 1 else 1
    if width == 2 and not first.label_names and options.get("task") == "survival":
        options.setdefault("time", "time")
    time = [options["time"]] if "time" in options else []
    count = max(1, width - len(time))
    unnamed = ["label"] if count == 1 else [f"label_{number}" for number in range(count)]
    options.setdefault("label", [name for name in first.label_names if name not in time] or unnamed)
    return [*time, *options["label"]]


def _in_python(message: str) -> str:
    """Spell the options in a message as `draft` takes them: `--task regression` as `task=`."""

    def argument(option: re.Match[str]) -> str:
        name = "a site" if option[1] == "site" else f"{option[1].replace('-', '_')}="
        return name + (f'"{option[2].strip()}"' if option[2] else "")

    return _OPTION.sub(argument, message)
