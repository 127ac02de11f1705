"""Compile a method's steps for a plan: check them, and add the model, evaluation and bounds."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from secure_fed.errors import InputError
from secure_fed.plan.bounds import with_bounds
from secure_fed.plan.declaration import Declaration, DeclarationError
from secure_fed.plan.steps import EVALUATION, Step
from secure_fed.plan.terms import Terms
from secure_fed.protocols.pods import allows_groups

MAX_STEPS = 64


def compile_steps(method: Declaration, terms: Terms) -> tuple[Step, ...]:
    """Return a plan's steps. Raise `InputError` if the method's declaration is unsound."""
    own = list(method.steps(terms))
    if not 0 < len(own) <= MAX_STEPS:
        raise DeclarationError(method.name, f"it has {len(own)} steps; give 1 to {MAX_STEPS}")
    steps = method.all_steps(terms, own)
    if problems := list(_problems(steps, terms)):
        raise InputError(*(f"method {method.name}: {problem}" for problem in problems))
    return with_bounds(terms, [_in_one_form(terms, step) for step in steps])


def _in_one_form(terms: Terms, step: Step) -> Step:
    """Keep a step's group sums or its plain sums, but never both.

    A sum over all sites, less a group's sum from another round, could leave one or two sites.
    """
    if step.group_sums and allows_groups(len(terms.sites), terms.aggregation.threshold):
        return replace(step, sums=())
    return replace(step, group_sums=())


def _problems(steps: Sequence[Step], terms: Terms) -> Iterator[str]:
    releases = [release for step in steps for release in step.releases]
    yield from _twice("step", [step.name for step in steps])
    yield from _twice("release", [release.name for release in releases])
    for number, step in enumerate(steps):
        earlier = [None, *(other.name for other in steps[:number])]
        found = *_step_problems(step, earlier, terms.rounds), *_total_problems(step, terms)
        yield from (f"in the step {step.name}, {problem}" for problem in found)
    told = sorted({each.name for step in steps for each in step.fields if each.from_target})
    if terms.private_target and told:
        yield f"it broadcasts {', '.join(told)} from a private target; use another method"
    for release in releases:
        share, sensitivity, epochs = release.share, release.sensitivity, release.epochs
        if not (sensitivity is None or 0 <= sensitivity < math.inf) or (epochs or 1) < 1:
            yield f"the release {release.name} is out of range; give positive, finite numbers"
        elif sensitivity == 0 and (share or epochs):
            yield f"the release {release.name} reads no row; give it no share and no epochs"
        elif sensitivity != 0 and share is not None and not 0 < share <= 1:
            yield f"the release {release.name} has a share of {share}; give one from 0 to 1"
    reading = [r for s in steps if s.rounds != () for r in s.releases if r.sensitivity != 0]
    room = 1 - 1e-3 * any(release.share is None for release in reading)
    if terms.private and sum(release.share or 0 for release in reading) > room + 1e-9:
        yield "its releases' shares, with the evaluation's, use up the budget; lower some"
    if terms.private and not any(release.name != EVALUATION for release in reading):
        yield "it declares no release, and under DP it can read rows only in one; add them"


def _step_problems(step: Step, earlier: Sequence[str | None], rounds: int) -> Iterator[str]:
    if not step.name.isidentifier() or step.name.startswith("_"):
        yield "the name is not a valid function name; use letters, digits and underscores"
    if not step.sums:
        yield "nothing is summed; give it a Summand"
    for sums in (step.sums, step.group_sums):
        yield from _twice("summand", [each.name for each in sums])
        for each in sums:
            if not (0 < each.bound < math.inf or (each.kind != "value" and each.bound == 0)):
                yield f"{each.name} has no bound; give the most that one site's values can be"
            if (each.kind == "test") != ((each.least or 0) > 0) or (each.least and step.group_sums):
                yield f"{each.name} needs both kind test and a least above 0, and no groups"
            if each.resolution is not None and not 0 < each.resolution <= each.bound:
                yield f"{each.name} has no usable resolution; give one above 0, up to its bound"
    yield from _twice("field", [declared.name for declared in step.fields])
    for after in {step.after, *(declared.after for declared in step.fields)} - set(earlier):
        yield f"after names {after!r}, which is no earlier step; correct it"
    if step.group_sums and not step.after:
        yield "group_sums needs the survivors of an earlier step; set after to that step"
    for name in set(step.kept) - {each.name for each in step.sums}:
        yield f"kept names {name!r}, which is not summed; correct it"
    if not all(1 <= round_ <= rounds for round_ in step.rounds or ()):
        yield f"rounds is {step.rounds}; give rounds from 1 to {rounds}"


def _total_problems(step: Step, terms: Terms) -> Iterator[str]:
    is_shared = terms.shares_noise and any(each.sensitivity != 0 for each in step.releases)
    if is_shared and (step.group_sums or step.kept or any(r.epochs for r in step.releases)):
        yield "training, groups and kept parts rule out shared noise; set privacy.noise to own"
    for each in (*step.sums, *step.group_sums):
        release = step.release_of(each)
        if release and release.local:
            yield f"{each.name} is the total of a local release, which is not sent; remove one"
        if (is_shared or each.kind == "total") and (not release or release.sensitivity == 0):
            yield f"{each.name} is the total of no release; give it that release's name"


def _twice(what: str, names: Sequence[str]) -> Iterator[str]:
    for name, count in Counter(names).items():
        if count > 1:
            yield f"more than one {what} is called {name}; rename it"
