"""Subtract two analyses of one study, whose cohorts differ by one patient."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from secure_fed.analyses.statistics import published
from secure_fed.data.rows import Rows
from secure_fed.plan.results import Chapter, Result, Table
from secure_fed.study.checks import validate
from secure_fed.threat_models.federation import federation
from secure_fed.threat_models.finding import Finding, Trial
from secure_fed.threat_models.honest import HonestRounds
from secure_fed.threat_models.repeated_sums import SumsLab

_PATIENTS, _AGE, _DEFAULT = 120, 70.5, 10
_SECRETS = ("diagnosis", "genotype", "status")  # in the order in which a site reads them
_LEVELS = ["a", "b", "c"]


def one_patient_apart(lab: SumsLab) -> Iterator[Finding]:
    """Describe made-up patients up to the victim's age, with and without the victim."""
    if not lab.study.members or lab.study.private:
        return
    random, rows = np.random.default_rng(0), {}
    for name in lab.sites:
        secrets = random.integers(0, len(_LEVELS), (_PATIENTS, len(_SECRETS)))
        x = np.column_stack([random.integers(40, 90, _PATIENTS), secrets]).astype(np.float64)
        rows[name] = Rows(torch.from_numpy(x), torch.zeros(_PATIENTS, dtype=torch.int64))
    rows[lab.victim].x[0, 0] = _AGE
    truth = zip(_SECRETS, rows[lab.victim].x[0, 1:].long().tolist(), strict=True)
    hidden = {(name, _LEVELS[level]) for name, level in truth}

    def trial(min_cell: int) -> Trial:
        with_, without = (_counts(each.results) for each in _chapters(lab, rows, min_cell))
        guesses = {cell for cell in without if with_.get(cell) == without[cell] + 1}
        return Trial(f"privacy.min_cell = {min_cell}", float(len(guesses & hidden)))

    own = lab.study.privacy.min_cell
    yield Finding(
        "close-cohorts",
        "reader",
        "Subtract the tables of two analyses whose cohorts differ by one made-up patient",
        "values of that patient that were recovered",
        1,
        trial(1),
        trial(own),
        trial(_DEFAULT) if own < _DEFAULT else None,
    )


def _chapters(lab: SumsLab, rows: dict[str, Rows], min_cell: int) -> list[Chapter]:
    columns = {"age": {"range": [0, 100]}} | {name: {"categories": _LEVELS} for name in _SECRETS}
    table = {"method": "statistics", "formula": f"~ {' + '.join(_SECRETS)}"}
    cohorts = {"with": f"age <= {_AGE}", "without": f"age < {_AGE}"}
    study = {
        "sites": {name: {"rows": _PATIENTS} for name in rows},
        "data": {"kind": "table", "columns": columns},
        "aggregation": {"backend": lab.backend},
        "privacy": {"min_cell": min_cell},
        "analyses": [table | {"name": name, "where": where} for name, where in cohorts.items()],
    }
    with federation(validate(study).plan, rows) as made:
        rounds = HonestRounds(made)
        while not rounds.coordinator.finished and rounds.run_round():
            pass
    return [each for each in rounds.coordinator.results() if isinstance(each, Chapter)]


def _counts(results: Sequence[Result]) -> dict[tuple[object, object], int]:
    files = (each for each in results if isinstance(each, Table) and each.file == published.FILE)
    listed = (row for each in files for row in each.rows)
    return {(c, level): n for c, name, level, n in listed if name == "count" and isinstance(n, int)}
