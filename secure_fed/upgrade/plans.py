"""Plans of format 1, as the headers of logs and the folders of runs store them."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from secure_fed.ledger.entries import Entry
from secure_fed.plan import stored
from secure_fed.plan.network import NetworkShapes, shapes_of
from secure_fed.plan.plan import Plan
from secure_fed.plan.steps import EXTRACTOR, TARGET_ROWS
from secure_fed.protocols.backends import BackendFacts
from secure_fed.protocols.transitions import Form
from secure_fed.study.checks import as_stored
from secure_fed.study.stored_plan import read_plan, stand_in
from secure_fed.upgrade.data_keys import earlier_data
from secure_fed.upgrade.frozen import with_trained_norm
from secure_fed.upgrade.models import earlier_model, was_adapted
from secure_fed.upgrade.run_state import is_earlier
from secure_fed.upgrade.steps import MEANINGS, earlier_steps
from secure_fed.upgrade.studies import upgrade_study

# Format 1 left these keys out while they had these values.
_LEFT_OUT: dict[str, dict[str, Any]] = {
    "target": {"private": False},
    "training": {"head_rate_factor": 1.0},
    "aggregation": {"bits": 32},
    "privacy": {"noise": "own", "colluders": 1},
}


@dataclass(frozen=True)
class EarlierPlan(Plan):
    """A plan of format 1, which can be audited but not run."""

    @property
    def backends(self) -> list[BackendFacts]:
        """The backends, also in the five-phase form that every sum took in wire version 1."""
        own = super().backends
        return [*own, *(replace(each, forms=(Form.FIVE_TRIPS,)) for each in own)]

    def warnings(self) -> Iterator[str]:
        """Yield the known faults of the release that made the run, and then today's warnings."""
        if self.has_groups:
            yield "In the release that made this run, a GALA group could be two sites."
        if self.method == "copa" and not self.private:
            yield "In the release that made this run, each site's agreement followed from the sum."
        yield from super().warnings()


def plan_of_any_format(agreed: Mapping[str, Any], entries: Sequence[Entry] = ()) -> Plan:
    """Read a stored plan. If it lacks the shapes of a user's network, `entries` give them."""
    if not is_earlier(agreed):
        return read_plan(agreed)
    steps = stored.read_steps(agreed[stored.KEY], MEANINGS) if stored.KEY in agreed else ()
    shares = any(field.name == TARGET_ROWS for step in steps for field in step.fields)
    method = replace(
        stand_in(agreed),
        needs_target=agreed["method"] in ("copa", "gala"),
        may_share_target=shares or agreed["method"] == "copa",
    )
    resolved = as_stored(todays_keys(agreed), method)
    data, model = resolved.settings.data, resolved.settings.model
    if steps:
        terms = resolved.terms(stored.network_of(steps, data))
    elif model.extractor:
        terms = resolved.terms(_logged(entries))
    else:
        terms = resolved.terms(with_trained_norm(shapes_of(data, model), model))
    steps = steps or earlier_steps(terms, agreed)
    plan = resolved.assembled(terms, steps, agreed, adapts=was_adapted(agreed))
    return EarlierPlan(**vars(plan))


def todays_keys(agreed: Mapping[str, Any]) -> dict[str, Any]:
    """Return a plan's keys under today's names, with its own release's defaults filled in."""
    upgrade_study(keys := copy.deepcopy({k: v for k, v in agreed.items() if k != stored.KEY}))
    keys |= {name: left_out | keys[name] for name, left_out in _LEFT_OUT.items() if name in keys}
    keys["data"] = earlier_data(keys["data"])
    return keys | ({"model": earlier_model(keys["model"])} if "model" in keys else {})


def _logged(entries: Sequence[Entry]) -> NetworkShapes:
    """Return the network's shapes from a log's first upload, or else its first broadcast."""
    tensors, width = None, None
    for entry in (e for kind in ("Receipt", "Start") for e in entries if e.kind == kind):
        shapes = dict(entry.shapes)
        own = {k.removeprefix(EXTRACTOR): v for k, v in shapes.items() if k.startswith(EXTRACTOR)}
        tensors = tensors or own
        for name in sorted(shapes.keys() - {EXTRACTOR + k for k in own}):
            if width is None and name.endswith(("head", "centroids")):
                width = max(1, min(int(shapes[name][-1]) - name.endswith("head"), 2**24))
        if tensors and width:
            break
    # With no entry yet, any tensor will do: all that matters is that the network has one.
    return NetworkShapes(tuple((tensors or {"weight": ()}).items()), (), width or 1)
