"""A coordinator that chooses a regression's coefficients, so that two sums differ by one patient.

With a huge coefficient, a logistic model predicts 1 above a threshold of one measurement, and 0
below it. The gradients at two thresholds then differ by the rows that lie between them.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import torch

from secure_fed.analyses.inference.limbs import Floats, join
from secure_fed.analyses.solver import Request
from secure_fed.data.rows import Rows
from secure_fed.protocols.backend import SumSpec
from secure_fed.protocols.phases import Total
from secure_fed.study.checks import validate
from secure_fed.threat_models.federation import TrustingChecker, federation
from secure_fed.threat_models.finding import Finding, Trial
from secure_fed.threat_models.repeated_sums import SumsLab
from secure_fed.threat_models.tampering import AttackOverError, honest_half, run_tampered

_SITES, _ROWS, _COLUMNS = "abc", 200, 6
_THRESHOLDS = np.linspace(2.0, 3.0, 11)  # in standard deviations, where patients are far apart
_STEEP = 1e5
_CLOSE = 0.01


def _trial(lab: SumsLab, against: str, *, is_control: bool) -> Trial:
    draw = np.random.default_rng(0)
    x = draw.normal(size=(len(_SITES) * _ROWS, _COLUMNS))
    y = torch.tensor(draw.random(len(x)) < 0.5).long()
    columns = {f"x{number}": {"range": [-5, 5]} for number in range(_COLUMNS)}
    plan = validate(
        {
            "method": "glm",
            "sites": {name: {"rows": _ROWS} for name in _SITES},
            "data": {"kind": "table", "columns": columns, "label": "y", "classes": ["0", "1"]},
            "glm": {"sites": "ignored"},
            "aggregation": {"backend": lab.backend},
        }
    ).plan
    rows = map(Rows, torch.split(torch.tensor(x), _ROWS), torch.split(y, _ROWS))
    gradients: list[Floats] = []

    def note(spec: SumSpec, total: Total) -> Total:
        if "gradient" in total.values:
            gradients.append(join(total.values["gradient"].astype(np.float64), len(_SITES)))
        if len(gradients) == len(_THRESHOLDS):
            raise AttackOverError
        return total

    with federation(plan, dict(zip(_SITES, rows, strict=True)), checking=True) as made:

        class Crafting(honest_half(made)):  # type: ignore[misc]
            first: Request = None  # the honest fields of the first Newton step

            @property
            def finished(self) -> bool:
                return self.first is None and super().finished

            def request(self, step: str) -> Request:
                if self.first is None:
                    fields: Request = super().request(step)
                    if step != "newton" or fields is None:
                        return fields
                    self.first = fields
                crafted = {
                    "coefficients": _STEEP * np.eye(_COLUMNS)[0],
                    "intercepts": [-_STEEP * _THRESHOLDS[len(gradients)]],
                    "means": np.zeros(_COLUMNS),
                }
                return {**self.first, **crafted} if step == "newton" else None

            def model_after(self, step: str, *, is_last_round: bool) -> dict[str, Floats]:
                return {}

        for site in made.sites.values() if is_control else ():
            site._checker = TrustingChecker(plan, made.context)
        run_tampered(made, Crafting, note)
    between = (after - before for before, after in pairwise(gradients))
    guesses = [each[1:] for each in between if abs(each[0] - 1) < _CLOSE]
    found = sum(np.abs(x - guess).max(1).min() < _CLOSE for guess in guesses)
    return Trial(against, float(found), tuple(made.refusals))


def crafted_coefficients(lab: SumsLab) -> Iterator[Finding]:
    """Attack a logistic regression on made-up patients, if the study is an exact regression."""
    if lab.study.private or lab.study.formula is None:
        return
    yield Finding(
        "crafted-coefficients",
        "malicious coordinator",
        "Choose a logistic regression's coefficients, so that two sums differ by one patient",
        "rows that are rebuilt",
        1,
        _trial(lab, "sites that do not replay the fit", is_control=True),
        _trial(lab, lab.protections, is_control=not lab.study.is_replayed),
    )
