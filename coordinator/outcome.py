"""What a run leaves: the model that the sites sign, and the method's results or why it has none."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from secure_fed.errors import InputError
from secure_fed.learning.model import pack_model
from secure_fed.learning.tensor_files import pack
from secure_fed.plan import published
from secure_fed.plan.model_file import model_notes
from secure_fed.plan.plan import Plan
from secure_fed.plan.published import Published
from secure_fed.plan.results import Result
from secure_fed.runtime.coordinator_half import CoordinatorHalf, CoordinatorMethod


@dataclass(frozen=True)
class Outcome:
    """A run with no model still has a file of one, with no tensors, which ends it for the sites."""

    model: bytes
    has_model: bool
    results: Sequence[Result] = ()
    problems: Sequence[str] = ()

    def as_metrics(self) -> dict[str, Any]:
        """Further keys of `metrics.json`."""
        results = msgspec.to_builtins(self.results)
        return {"has_model": self.has_model, "results": results, "problems": list(self.problems)}


def outcome_of(plan: Plan, method: CoordinatorHalf, *, is_withheld: bool = False) -> Outcome:
    """After the last round. `is_withheld` says that the model was adapted to a private target."""
    if isinstance(method, CoordinatorMethod):
        model = pack_model(plan, method.model, method.extractor.front, is_withheld=is_withheld)
        return Outcome(model, True, method.results())
    try:
        results = method.results()
    except InputError as error:
        return Outcome(
            pack({}, _notes(plan, Published(problems=error.problems))),
            False,
            problems=error.problems,
        )
    tensors = {f.name: method.model[f.name] for f in plan.declaration.own_model(plan)}
    return Outcome(pack(tensors, _notes(plan, Published(results))), bool(tensors), results)


def _notes(plan: Plan, found: Published) -> dict[str, Any]:
    """The model's notes, with the results for the sites unless they are too large to send."""
    shown = msgspec.to_builtins(found)
    fits = len(json.dumps(json.dumps(shown))) <= plan.largest_results
    return model_notes(plan) | ({published.KEY: shown} if fits else {})
