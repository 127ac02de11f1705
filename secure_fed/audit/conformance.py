"""Check that a log's entries are what its study allows, and work out what they cost in ε."""

import math
from collections import defaultdict
from collections.abc import Callable

from secure_fed.audit.logs import MALFORMED, Log
from secure_fed.clients.gate import BEFORE_A_COHORT, OUTSIDE_A_SUM, sendable
from secure_fed.ledger.entries import Entry
from secure_fed.plan.schedule import Schedule
from secure_fed.privacy.accounting import compose
from secure_fed.protocols.errors import ViolationError
from secure_fed.protocols.messages import (
    COORDINATOR,
    Position,
    Receipt,
    Start,
)


class _StrayError(Exception):
    """An entry does not fit the plan. The message completes the sentence "entry N ..."."""


def _check_each(log: Log, check: Callable[[Entry], None]) -> None:
    for number, entry in enumerate(log.entries, 1):
        try:
            if entry.run != log.header.run:
                raise _StrayError("is another run's")
            check(entry)
        except _StrayError as stray:
            raise log.broken(number, str(stray)) from None
        except MALFORMED:
            raise log.broken(number, "is malformed") from None


class _Allowed:
    """The messages and the uploads that the plan of a log lets a site send."""

    def __init__(self, log: Log) -> None:
        plan, self._schedule = log.plan, Schedule(log.plan, log.context)
        self.contents = {(kind.kind(), content.id) for kind, content in sendable(plan)}
        self.kinds = {kind for kind, _ in self.contents}
        self._uploads = {
            step.name: [
                ([(s.name, tuple(s.shape)) for s in sums], backend.name)
                for sums, backend in (
                    (step.sums, plan.backend(step)),
                    (step.group_sums, plan.backend(in_groups=True)),
                )
                if sums
            ]
            for step in plan.steps
        }

    def step(self, entry: Entry) -> str:
        try:
            if entry.step >= 0:
                return self._schedule.step(entry.position).name
        except ViolationError:
            pass
        raise _StrayError("is for a sum that the plan does not have")

    def check_upload(self, entry: Entry) -> None:
        if (entry.shapes, entry.protection) not in self._uploads[self.step(entry)]:
            raise _StrayError("uploads fields, or with a protection, that the plan does not have")


def check_ledger(log: Log) -> None:
    """Check that every entry is something that the study lets a site send."""
    plan, answered = _Allowed(log), set[tuple[Position, str]]()

    def check(entry: Entry) -> None:
        if (entry.sender, entry.recipient) != (log.header.owner, COORDINATOR):
            raise _StrayError("is not from this site to the coordinator")
        if entry.kind not in plan.kinds:
            raise _StrayError("is a kind of message that the plan does not have")
        held = [name.split(":")[0] for name, _ in entry.shapes]
        names = {(entry.kind, name) for name in held}
        if not entry.is_a(Receipt) and not names <= plan.contents:
            raise _StrayError("holds a field that the plan does not have")
        _check_checks(log, entry)
        if entry.is_a(*OUTSIDE_A_SUM):
            return
        plan.step(entry)
        if (entry.position, entry.kind) in answered:
            raise _StrayError("answers a sum a second time")
        answered.add((entry.position, entry.kind))
        cohort = entry.members
        if len(set(cohort) & set(log.context.sites)) != len(cohort):
            raise _StrayError("has a cohort with a stranger, or with one site twice")
        threshold = log.plan.aggregation.threshold
        if entry.attempt and threshold < len(log.plan.sites):
            raise _StrayError("repeats a sum that does not need every site")
        if not entry.is_a(*BEFORE_A_COHORT) and len(cohort) < threshold:
            raise _StrayError("has a cohort below the threshold")
        if entry.is_a(Receipt):
            plan.check_upload(entry)

    _check_each(log, check)


def _check_checks(log: Log, entry: Entry) -> None:
    if record := entry.checked:
        most = log.plan.aggregation.max_target_step * (1 + math.sqrt(log.plan.tolerance))
        if record.replayed != log.plan.is_replayed:
            raise _StrayError("does not record the checks that the plan has")
        if not all(step.share <= most for step in record.target_steps):
            raise _StrayError("takes a step on the target that is past the plan's bound")


def check_transcript(log: Log) -> None:
    """Check that every entry is between the coordinator and a site, and has planned fields."""
    plan, planned = _Allowed(log), set(log.plan.fields)

    def check(entry: Entry) -> None:
        ends = {entry.sender, entry.recipient}
        if COORDINATOR not in ends or not ends <= log.context.keys.keys():
            raise _StrayError("is not between the coordinator and a site")
        is_start = entry.is_a(Start) and entry.sender == COORDINATOR
        if is_start and {name for name, _ in entry.shapes} - planned:
            raise _StrayError("broadcasts a field that the plan does not have")
        was_unasked = entry.protection in ("discarded", "none") and not entry.shapes
        if entry.is_a(Receipt) and not was_unasked:
            plan.check_upload(entry)

    _check_each(log, check)


def recompute_epsilon(log: Log) -> tuple[float, float] | tuple[None, None]:
    """Compute ε from the noise that a checked ledger records, and not from the study's promise.

    The first value counts on the other honest sites' shares of the noise. The second holds even if
    all other sites collude. Both are None without DP.
    """
    plan = log.plan
    if not plan.private:
        return None, None
    planned = {release.name: release for release in plan.mechanisms(log.header.owner)}
    names = [step.name for step in plan.steps]
    uploads = defaultdict[str, set[int]](set)  # A repeated sum counts once, so it costs no more.
    uses: dict[str, tuple[float, float, int]] = {}

    def check(entry: Entry) -> None:
        if not entry.is_a(Receipt):
            return
        uploads[names[entry.step]].add(entry.round)
        account = entry.noise
        if sorted(record.release for record in account) != sorted(planned):
            raise _StrayError("does not account for every release")
        for record in account:
            release = planned[record.release]
            if not release.sensitivity:
                continue
            noise, rate = record.noise_multiplier, record.sampling_rate
            # Take the worst of all entries: the least noise, and the highest rate and count.
            least, highest, count = uses.get(release.name, (noise, rate, 0))
            paid = record.count >= release.per_round * len(uploads[release.step])
            if not (paid and 0 < noise < math.inf and release.sampling_rate <= rate <= 1):
                raise _StrayError(f"sends more of {release.name} than it accounts for")
            uses[release.name] = min(least, noise), max(highest, rate), max(count, record.count)

    _check_each(log, check)
    delta, roots = plan.privacy.delta, {name: math.sqrt(planned[name].shares) for name in uses}
    epsilon = compose([(roots[name] * z, q, count) for name, (z, q, count) in uses.items()], delta)
    if not epsilon <= plan.epsilon_of(log.header.owner) * (1 + 1e-6):
        last = max(n for n, entry in enumerate(log.entries, 1) if entry.is_a(Receipt))
        raise log.broken(last, f"brings ε to {epsilon:.3g}, above the study's")
    return epsilon, compose(uses.values(), delta) if plan.shares_noise else epsilon
