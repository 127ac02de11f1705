"""A broadcast that is not exactly what its step declares is refused before a row is read."""

import math

import pytest
import torch

from secure_fed.plan.steps import TARGET_ROWS
from secure_fed.protocols.broadcast import Broadcast
from secure_fed.protocols.errors import Code
from secure_fed.protocols.messages import Position
from secure_fed.runtime.broadcasts import fill_fields
from tests.clients.hostile import VARIANTS, composed, playing
from tests.slow import slow_except


def with_first(value, number):
    changed = value.clone()
    changed.view(-1)[0] = number
    return changed


def spoilt(field, value):
    """Every way in which one field can be wrong. None leaves it out."""
    yield from (None, value[None], value.half(), value.to(torch.int32), value.to(torch.bool))
    if value.ndim:
        yield from (value[:0], torch.cat([value, value]), value[0].clone())
    if value.is_floating_point():
        yield from (with_first(value, number) for number in (math.nan, math.inf, -math.inf))
    for limit, beyond in ((field.low, -1), (field.high, 1)):
        if limit is not None:
            yield with_first(value, limit + beyond)
    if field.unit_rows:
        yield value * 1.01


def bad_broadcasts(step, parts):
    good = composed(parts).parts
    for field in step.fields:
        if field.name in parts[field.part]:
            for value in spoilt(field, torch.as_tensor(parts[field.part][field.name])):
                others = {k: v for k, v in parts[field.part].items() if k != field.name}
                changed = others if value is None else others | {field.name: value}
                yield composed(parts | {field.part: changed})
    for part in ("model", "notes"):
        yield composed(parts | {part: parts[part] | {"present": torch.ones(4)}})
        yield Broadcast(good | {part: b"junk"})
        yield Broadcast({name: data for name, data in good.items() if name != part})
    yield Broadcast(good | {"present": good["notes"]})
    if not parts["target"]:
        yield composed(parts | {"target": {TARGET_ROWS: torch.ones(5, 3)}})


@pytest.mark.parametrize(
    "variant", slow_except(VARIANTS, *(v for v in VARIANTS if not v.endswith(("masks", "signals"))))
)
def test_every_fault_of_every_field_is_refused_and_changes_nothing(variant, monkeypatch):
    monkeypatch.setattr("secure_fed.clients.site.MAX_BAD_REQUESTS", 1000)
    one_round = (
        {} if "data" in VARIANTS[variant] and "model" not in VARIANTS[variant] else {"rounds": 1}
    )  # which has every step
    with playing(variant, **one_round) as play:
        for number, step in enumerate(play.schedule.steps):
            play.made.truth.clear()
            for broadcast in bad_broadcasts(step, play.parts(Position(1, number))):
                assert play.begin("a", 1, step.name, broadcast=broadcast) is Code.BAD_BROADCAST
            assert not play.made.truth
            play.open(1, step.name)


@pytest.mark.parametrize(("variant", "source"), [("copa", "agreement"), ("gala", "centroids")])
def test_notes_come_exactly_when_history_has_the_sum_that_they_are_from(variant, source):
    with playing(variant) as play:
        without = play.broadcast(play.schedule.position(1, "update"))
        play.open(1, source)
        with_notes = play.broadcast(play.schedule.position(1, "update"))
        assert play.begin("a", 1, "update", broadcast=without) is Code.BAD_BROADCAST
        assert play.begin("a", 2, "update", broadcast=with_notes) is Code.BAD_BROADCAST


def test_the_coordinator_holds_a_note_from_a_spoilt_sum_to_its_range():
    with playing("copa") as play:
        (total,) = (f for f in play.schedule.steps[1].fields if f.name == "agreement_total")
    filled = (fill_fields([total], {total.name: torch.tensor([value])}) for value in (-3, 2.5, 9))
    assert [float(parts["notes"][total.name]) for parts in filled] == [0, 2.5, 4]
