"""Say where and why a run ended early, in the same words for every party."""

from collections.abc import Collection

from secure_fed.plan.plan import Plan
from secure_fed.protocols.backend import least_threshold
from secure_fed.protocols.messages import EarlyEnd

_CAUSES = {
    "withdrawn": "{} withdrew",
    "lost": "{} did not come back within deployment.join_seconds",
    "interrupted": "every attempt at that sum was interrupted, the last by {}",
    "failed": "a sum that the result needs would not open",
    "spoilt": "the sites found that this sum's total was not the sum of their uploads",
}


def is_signed(plan: Plan, signers: Collection[str]) -> bool:
    """Whether the signers are a majority and three or more, as only one model's can be."""
    return len(signers) >= least_threshold(len(plan.sites))


def early_end_in_words(plan: Plan, early: EarlyEnd, signers: Collection[str]) -> str:
    """Return one line for the terminal, the report and the status."""
    at, where = early.position, "after its last sum"
    if at.round <= plan.rounds:
        where = f"in round {at.round} of {plan.rounds}, at the step {plan.steps[at.step].name}"
    culprits = ", ".join(early.sites) or "the coordinator"
    unsigned = (
        "; it is unsigned, since too few sites were left to confirm that all got the same one"
    )
    return (
        f"the run ended early, {where}, since {_CAUSES[early.cause].format(culprits)}"
        f"; any model is from the sums before that{'' if is_signed(plan, signers) else unsigned}"
        "; to go on, start a new study"
    )
