"""The file that the sites sign at the end of a run: the model, with any results of an analysis."""

import json
from collections.abc import Sequence

import msgspec

from secure_fed.errors import InputError
from secure_fed.learning.tensor_files import pack
from secure_fed.plan import published
from secure_fed.plan.model_file import model_notes
from secure_fed.plan.plan import Plan
from secure_fed.plan.published import Published
from secure_fed.runtime.coordinator_half import CoordinatorHalf, has_network


def final_file(plan: Plan, half: CoordinatorHalf, *, is_early: bool) -> bytes:
    """Return the file that follows from a half's state. An analysis that ends early has none."""
    if has_network(half):
        return half.packed_model(plan)
    try:
        return empty_file(plan) if is_early else results_file(plan, half, Published(half.results()))
    except InputError:
        return empty_file(plan)


def results_file(plan: Plan, half: CoordinatorHalf, found: Published) -> bytes:
    """Return an analysis's file, with the tensors of any fitted formula."""
    tensors = {each.name: half.model[each.name] for each in plan.declaration.own_model(plan)}
    return pack(tensors, _notes(plan, found))


def empty_file(plan: Plan, problems: Sequence[str] = ()) -> bytes:
    """Return the file of a run that leaves no model and no results."""
    return pack({}, _notes(plan, Published(problems=problems)))


def _notes(plan: Plan, found: Published) -> dict[str, object]:
    """Return the model's notes, with the results for the sites unless they are too large."""
    shown = msgspec.to_builtins(found)
    fits = len(json.dumps(json.dumps(shown))) <= plan.largest_results
    return model_notes(plan) | ({published.KEY: shown} if fits else {})
