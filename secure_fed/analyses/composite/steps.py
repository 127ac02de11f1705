"""Join the steps of several analyses, so that one sum serves all that are ready for it.

Analyses that wait for no other are the first wave, and those that take weights from one of them are
the second. Within a wave, steps of the same name become one. An analysis that does not
need a sum adds zeros to it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from secure_fed.analyses.composite.limits import limits_test
from secure_fed.plan.members import Member
from secure_fed.plan.steps import Field, Release, Step
from secure_fed.study.keys.spelling import listing

ACTIVE = "analyses"  # the field that says which of them a sum is for
NESTED = "nested"  # the field that says whose cohorts lie within one another
FULL = "full"  # the summand with which Table 1 and the curves vote on their bins


@dataclass(frozen=True)
class JointStep:
    """A step of the whole study, and each analysis's own step within it."""

    name: str
    wave: int
    parts: list[tuple[Member, Step]] = field(default_factory=list)
    is_first: bool = False  # of its wave


def wave_of(member: Member) -> int:
    """Return 1 if an analysis waits for its weights, and else 0. Their source has none itself."""
    return int(member.source is not None)


def joint_steps(members: Sequence[Member]) -> list[JointStep]:
    """Return the joint steps, in an order that keeps that of each analysis's own."""
    joined: list[JointStep] = []
    for member in sorted(members, key=wave_of):
        wave = wave_of(member)
        place = sum(each.wave < wave for each in joined)
        for step in member.plan.steps:
            later = range(place, len(joined))
            found = next((n for n in later if _may_join(joined[n], member, step)), None)
            if found is None:
                same = sum(each.parts[0][1].name == step.name for each in joined)
                joined.insert(place, JointStep(step.name + f"_{same + 1}" * bool(same), wave))
            place = place if found is None else found
            joined[place].parts.append((member, step))
            place += 1
    waves = [each.wave for each in joined]
    return [replace(each, is_first=waves.index(each.wave) == n) for n, each in enumerate(joined)]


def _may_join(joint: JointStep, member: Member, step: Step) -> bool:
    other, first = joint.parts[0]
    return first.name == step.name and _rounds(other, first) == _rounds(member, step)


def _rounds(member: Member, step: Step) -> tuple[int, ...] | None:
    """Return the rounds that are charged under DP. Without it, an analysis may begin in any."""
    if not member.plan.private:
        return None
    return tuple(filter(step.is_due, range(1, member.plan.rounds + 1)))


def declared(joint: JointStep, members: Sequence[Member]) -> Step:
    """Return the declaration of a joint step. The analyses' models are added to it later."""
    meanings: dict[str, list[str]] = {}
    for member, step in joint.parts:
        meanings.setdefault(step.meaning, []).append(member.name)
    active = Field(ACTIVE, "which analyses a sum is for", (len(members),), "uint8", high=1)
    fields = [
        replace(each, name=member.prefix + each.name, optional=True)
        for member, step in joint.parts
        for each in step.fields
        if each.part != "model"
    ]
    if any(each.name == FULL for _, step in joint.parts for each in step.sums):
        meaning = "which analyses' cohorts lie within one another"
        fields.append(Field(NESTED, meaning, (len(members),) * 2, "uint8", high=1))
    sums = [replace(s, name=m.prefix + s.name) for m, step in joint.parts for s in step.sums]
    if joint.wave and joint.is_first:
        sums += limits_test(members).summands()
    return Step(
        joint.name,
        "; and ".join(f"{meaning} (for {listing(names)})" for meaning, names in meanings.items()),
        sums,
        releases=[each for m, step in joint.parts for each in _releases(m, step, members)],
        fields=[active, *fields],
        rounds=_rounds(*joint.parts[0]),
    )


def share_of(member: Member, members: Sequence[Member]) -> float:
    """Return an analysis's share of the privacy budget. By default, all have the same."""
    return (member.keys.share or 1.0) / sum(other.keys.share or 1.0 for other in members)


def _releases(member: Member, step: Step, members: Sequence[Member]) -> Iterator[Release]:
    if not step.releases:
        return
    shares = {each.name: each.share for each in member.plan.mechanisms(min(member.plan.sites))}
    for each in step.releases:
        share = share_of(member, members) * shares[each.name] / sum(shares.values())
        meaning = f"{each.meaning} (for {member.name!r})"
        yield replace(each, name=member.prefix + each.name, meaning=meaning, share=share or None)
