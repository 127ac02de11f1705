"""A study with `[[analyses]]`: several analyses under one approval, one budget and one ledger.

Each analysis keeps its own plan, site's class and solver. `steps.py` joins their steps, and
`pieces.py` and `exposure.py` hold the rules that keep their sums from being subtracted.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from secure_fed.analyses.composite.flow import Flow
from secure_fed.analyses.composite.questions import Questionnaire
from secure_fed.analyses.composite.steps import declared, joint_steps, share_of, wave_of
from secure_fed.methods import Field, Step, Terms
from secure_fed.plan.analysis import Composite
from secure_fed.plan.members import Member
from secure_fed.study.keys.analyses import COMPOSITE


def _steps(terms: Terms) -> list[Step]:
    members = terms.members
    own = [declared(joint, members) for joint in joint_steps(members)]
    return own if terms.private else [*Flow(terms).steps(), Questionnaire(members).step(), *own]


def _most_rounds(members: Sequence[Member]) -> int:
    longest: dict[int, int] = {}
    for member in members:
        wave = wave_of(member)
        longest[wave] = max(longest.get(wave, 0), member.plan.rounds)
    tests = 0 if members[0].plan.private else Questionnaire(members).most_sums
    return tests + sum(longest.values())


def _models(terms: Terms) -> list[Field]:
    return [
        replace(each, name=member.prefix + each.name)
        for member in terms.members
        for each in member.plan.declaration.own_model(member.plan)
    ]


def _description(terms: Terms) -> Iterator[str]:
    for member in terms.members:
        plan, title = member.plan, f" ({member.keys.title})" if member.keys.title else ""
        share = f" It has {share_of(member, terms.members):.0%} of the budget." * plan.private
        lines = " ".join(plan.declaration.description(plan))
        yield f"{member.name!r}{title}, by the method {plan.method}: {lines}{share}"
    if len(terms.members) > 1 and not terms.private and (least := terms.privacy.min_cell) > 1:
        yield (
            "Tests that show no count come first. An analysis is refused if its sums and those of "
            f"earlier ones would subtract to a sum over fewer than {least} patients, or over one "
            "or two sites. The others go on."
        )


def _warnings(terms: Terms) -> Iterator[str]:
    plans = (member.plan for member in terms.members)
    yield from dict.fromkeys(line for plan in plans for line in plan.declaration.warnings(plan))


ANALYSES = Composite(
    COMPOSITE,
    _steps,
    site=f"{__name__}.site:CompositeSite",
    coordinator=f"{__name__}.solver:CompositeSolver",
    title="Analysis plan",
    section="composite",  # it has no keys of its own, and the key `analyses` is no section
    replayed=True,
    most_rounds=_most_rounds,
    warnings=_warnings,
    description=_description,
    model_fields=_models,
    tasks=("classification", "regression", "survival"),
    supports_shared_noise=True,
)
