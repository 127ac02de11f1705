"""A coordinator that has a sum repeated after one site's restart, and subtracts the two totals."""

from collections.abc import Iterator
from functools import partial

import torch

from secure_fed.protocols.messages import Position
from secure_fed.runtime.broadcasts import compose_broadcast
from secure_fed.threat_models.federation import federation
from secure_fed.threat_models.finding import Finding, Trial, deviation
from secure_fed.threat_models.lab import Lab, flat


def _trial(lab: Lab, against: str, control: bool) -> Trial:
    """Restart the victim on another batch of rows, repeat the sum, and subtract the totals."""
    plan, rows = lab.plan(2, "masked", aggregation={"threshold": len(lab.sites)}), lab.few(4)
    is_early = torch.arange(len(rows[lab.victim])) < len(rows[lab.victim]) // 2
    with federation(plan, rows | {lab.victim: rows[lab.victim].take(is_early)}) as made:
        history, position = made.history, made.schedule.position(1, "update")
        broadcast = compose_broadcast(lab.initial_model, {})
        first = flat(made.conduct(position, broadcast, made.handlers).total)
        sent, made.history = flat(made.truth[lab.victim]), history  # it denies that the sum opened
        made.seat(lab.victim, rows[lab.victim].take(~is_early), resume=True)
        if control:
            made.sites[lab.victim]._driver.spent = Position(0, 0)
        second = flat(made.conduct(position.again, broadcast, made.handlers).total)
    change = flat(made.truth[lab.victim]) - sent
    found = 1 - float((second - first - change).norm() / change.norm()) if change.any() else 0.0
    return Trial(against, found, more={"largest_difference": float((second - first).abs().max())})


def recomputed_retry(lab: Lab) -> Iterator[Finding]:
    """Repeat a sum in which the other sites send the same values, so that their part cancels."""
    attempt = "Have a sum repeated after one site's restart, and subtract the two totals"
    measure = "1 − the relative error of the estimated difference between two updates of that site"
    lax, real = "a site that computes again", "a site that masks its stored vector again"
    yield deviation("recomputed-retry", attempt, partial(_trial, lab), lax, real, measure)
