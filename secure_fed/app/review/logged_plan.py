"""The plan that a log's header gives. It may be a stranger's, so no code that it names is run."""

import json
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from secure_fed import plugins
from secure_fed.errors import InputError
from secure_fed.plan import registry, stored
from secure_fed.plan.compiler import EVALUATION, compile_steps
from secure_fed.plan.method import Method
from secure_fed.plan.network import NetworkShapes
from secure_fed.plan.plan import Plan
from secure_fed.plan.steps import EXTRACTOR, TARGET_ROWS, Step
from secure_fed.plan.tasks import TASKS
from secure_fed.plan.terms import Terms
from secure_fed.protocols.chain import Entry
from secure_fed.schema.settings import Settings
from secure_fed.study.checks import validate
from secure_fed.study.resolved import FORMAT_1_METHODS


def logged_plan(
    agreed: dict[str, Any], entries: Sequence[Entry], allowed: Collection[str], source: str
) -> tuple[Plan, bool]:
    """The plan, and whether its network's shapes are only the log's word.

    `allowed` are the entry points that the reviewer lets it load, to build a user's network.
    """
    method = registry.built_in(agreed["method"])
    if agreed["method"] not in FORMAT_1_METHODS:
        return _from_stored_steps(agreed, method), False
    if method is None:
        raise InputError(f"it is a log of {agreed['method']}; audit it where that is installed")
    resolved, key = validate(agreed, method), "model.extractor"
    data, model = resolved.settings.data, resolved.settings.model
    if model.extractor is None:
        return resolved.plan, False
    if not plugins.is_allowed(model.extractor, key, allowed):
        return resolved.compiled(_logged_network(entries)), True
    from secure_fed.learning.networks import measure

    admitted = plugins.admit(model.extractor, key, allowed, source)
    return resolved.compiled(measure(data, model.model_copy(update={"extractor": admitted}))), False


def _from_stored_steps(agreed: dict[str, Any], known: Method | None) -> Plan:
    def steps_of(method: Method, terms: Terms) -> tuple[Step, ...]:
        meanings = {EVALUATION: "tallies over held-out rows"}
        with suppress(InputError):
            meanings |= {step.name: step.meaning for step in compile_steps(method, terms)}
        return stored.read_steps(agreed[stored.KEY], meanings)

    fields = [field for step in stored.read_steps(agreed[stored.KEY], {}) for field in step.fields]
    method = known or Method(
        agreed["method"],
        lambda terms: (),
        site="",
        coordinator="",
        network="model" in agreed,
        tasks=tuple(TASKS),
        may_share_target=any(field.name == TARGET_ROWS for field in fields),
    )
    wanted = {*Settings.model_fields, *([known.options_key] if known else [])}
    resolved = validate({key: value for key, value in agreed.items() if key in wanted}, method)
    return replace(resolved.compiled(NetworkShapes((), (), 1), steps_of), agreed=agreed)


def _logged_network(entries: Sequence[Entry]) -> NetworkShapes:
    """As the first upload, or else the first broadcast, gives it."""
    tensors, width = None, None
    for entry in (e for kind in ("Receipt", "Start") for e in entries if e.kind == kind):
        shapes = {field["name"]: tuple(field["shape"]) for field in json.loads(entry.fields)}
        own = {k.removeprefix(EXTRACTOR): v for k, v in shapes.items() if k.startswith(EXTRACTOR)}
        tensors = tensors or own
        for name in sorted(shapes.keys() - {EXTRACTOR + k for k in own}):
            if width is None and name.endswith(("head", "centroids")):
                width = max(1, min(int(shapes[name][-1]) - name.endswith("head"), 2**24))
        if tensors and width:
            break
    return NetworkShapes(tuple((tensors or {}).items()), (), width or 1)
