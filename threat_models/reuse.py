"""A coordinator that gets a site to use one secret in two sums, in the forms with fewer trips."""

from collections.abc import Iterator
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from msgspec.structs import astuple

from secure_fed.protocols.backend import SumSpec
from secure_fed.protocols.errors import AttemptFailedError
from secure_fed.protocols.fixed_point import WORD
from secure_fed.protocols.masked.double_masking import MaskedCoordinator
from secure_fed.protocols.masked.keystream import Mask
from secure_fed.protocols.masked.one_trip import PairSecrets
from secure_fed.protocols.messages import KeyList, Position
from secure_fed.runtime.broadcasts import compose_broadcast
from secure_fed.threat_models.federation import Federation, decoded, federation
from secure_fed.threat_models.finding import Finding, Trial, deviation
from secure_fed.threat_models.lab import MANY_ROUNDS, Lab
from secure_fed.threat_models.masking import dead_model, extractor_found, unmasked


class _OneMaskForAll(PairSecrets):
    def masks(self, spec: SumSpec) -> list[Mask]:
        return [Mask(secret, peer < self.name) for peer, secret in self.secrets.items()]


def _reused_mask(lab: Lab, against: str, control: bool) -> Trial:
    """Ask again on a dead model, for which the victim uploads its bare mask, and subtract."""
    plan = lab.plan(1, "masked", rounds=MANY_ROUNDS, aggregation={"threshold": len(lab.sites)})
    with federation(plan, lab.few(1)) as made:
        layout, driver = made.secure_sum(lab.initial_model).layout, made.sites[lab.victim]._driver
        if control and driver.pairs:
            driver.pairs = _OneMaskForAll(*astuple(driver.pairs))
        uploads, truths = [], []
        for round_, model in ((2, lab.initial_model), (2, dead_model(lab)), (3, dead_model(lab))):
            start = compose_broadcast(model, {}).start(set(), made.history.since(0), KeyList(()))
            made.ask(lab.victim, made.schedule.position(round_, "update"), start)
            uploads.append(np.frombuffer(made.uploads[lab.victim], WORD))
            truths.append(made.truth[lab.victim])
    guess = decoded(layout, uploads[0] - uploads[-1])
    return Trial(against, extractor_found(guess, truths[0]), tuple(made.refusals))


def _moved_to(position: Position, keyed: Any) -> Any:
    """Copy a site's early keys and shares, as if they had been made for another sum."""
    again = copy(keyed)
    again._state, again._protector = copy(keyed._state), copy(keyed._protector)
    again._protector._held = dict(keyed._protector._held)
    again.spec = replace(keyed.spec, position=position)
    return again


def _rebuilt(made: Federation, place: int) -> bytes | None:
    assert made.machine is not None
    return MaskedCoordinator(made.machine.spec).rebuild(place, made.machine._reveals)


def _reused_keys(lab: Lab, against: str, control: bool) -> Trial:
    """Take the victim's mask key from a sum that is said to fail, and its seed from the next."""
    model, others = lab.initial_model, lab.sites[1:]
    plan = lab.plan(1, "masked", rounds=MANY_ROUNDS, aggregation={"threshold": len(others)})
    with federation(plan, lab.few(1)) as made:
        made.secure_sum(model)
        first: Any = made.machine
        history, third = made.history, made.schedule.position(3, "update")
        kept = {name: _moved_to(third, site._driver.sum) for name, site in made.sites.items()}
        made.secure_sum(model, round_=2, absent=[lab.victim])
        key = _rebuilt(made, len(others))
        for name, site in made.sites.items() if control else ():
            site._driver.sum = kept[name]
        made.history, made.machine, first.early.position = history, first, third
        with suppress(AttemptFailedError):
            made.secure_sum(model, round_=3)
        if made.history is history:  # the sites would not, so all that is left is fresh keys
            made.secure_sum(model, round_=4)
        last: Any = made.machine
        upload, seed = made.uploads[lab.victim], _rebuilt(made, 0)
        words = unmasked(last.spec, upload, lab.victim, last._keys, seed, key)
    score = extractor_found(decoded(last.spec.layout, words), made.truth[lab.victim])
    return Trial(against, score, tuple(made.refusals))


def secrets_used_twice(lab: Lab) -> Iterator[Finding]:
    """Try to reuse a mask and, with over three sites, early keys. Three sites deal none."""
    attempt = "In one round trip, get two uploads from one site, one of them of zeros, and subtract"
    lax, real = "masks that do not depend on the sum", "masked, in one round trip"
    yield deviation("reused-mask", attempt, partial(_reused_mask, lab), lax, real)
    if len(lab.sites) > 3:
        attempt = "In three round trips, say that a sum failed, and use its keys again for the next"
        lax, real = "sites that keep early keys after a failure", "masked, in three round trips"
        yield deviation("reused-early-keys", attempt, partial(_reused_keys, lab), lax, real)
