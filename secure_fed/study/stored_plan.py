"""Read the plan that a log, a run's folder or a model stores.

The file may be a stranger's, so no code that it names is run.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import msgspec

from secure_fed.errors import InputError
from secure_fed.plan import registry, stored
from secure_fed.plan.analysis import Analysis
from secure_fed.plan.declaration import Declaration
from secure_fed.plan.formula import Formula
from secure_fed.plan.members import Member, source_of
from secure_fed.plan.method import Method
from secure_fed.plan.plan import Plan
from secure_fed.plan.steps import EVALUATION
from secure_fed.plan.view import AnalysisView
from secure_fed.study.checks import as_stored
from secure_fed.study.compiler import compile_steps
from secure_fed.study.keys.settings import FORMAT
from secure_fed.tasks import TASKS


def read_plan(agreed: Mapping[str, Any]) -> Plan:
    """Rebuild a plan from all that its digest covers. Only the steps' descriptions are added."""
    if agreed["format"] != FORMAT:
        raise InputError(f"its plan has format {agreed['format']!r:.20}; upgrade secure-fed")
    stored.check_wire(own := agreed[stored.KEY])
    method = registry.built_in(agreed["method"]) or stand_in(agreed)
    resolved = as_stored(dict(agreed), method)
    if everyone := resolved.settings.analyses:
        plans = zip(everyone, map(read_plan, own[stored.MEMBERS]), strict=True)
        members = (Member(keys, plan, source_of(keys, everyone)) for keys, plan in plans)
        resolved = replace(resolved, members=tuple(members))
    steps, pin = stored.read_steps(own, {}), msgspec.convert(own.get(stored.FROZEN), str | None)
    terms = resolved.terms(stored.network_of(steps, resolved.settings.data, pin))
    terms = terms.through(msgspec.convert(own.get("view"), AnalysisView | None))
    terms = replace(terms, formula=msgspec.convert(own.get("formula"), Formula | None))
    meanings = {EVALUATION: "counts and totals over held-out rows"}
    with suppress(InputError):
        meanings |= {step.name: step.meaning for step in compile_steps(method, terms)}
    return resolved.assembled(terms, stored.read_steps(own, meanings), agreed, adapts=own["adapts"])


def stand_in(agreed: Mapping[str, Any]) -> Declaration:
    """Return a declaration with no code, for a method that is known only from a stored plan."""
    return (Method if "model" in agreed else Analysis)(
        agreed["method"],
        lambda terms: (),
        site="",
        coordinator="",
        tasks=TASKS,
        may_share_target=True,  # the plan has `target.share` only if the method honours it
    )
