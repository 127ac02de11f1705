"""Show a site's operator what a study will take, and get their approval of its digest."""

import logging
import sys
from collections.abc import Mapping

from secure_fed.errors import InputError
from secure_fed.plan.plan import Plan
from secure_fed.plan.registry import BUILT_IN
from secure_fed.privacy.accounting import plan_privacy
from secure_fed.protocols.identity import Card
from secure_fed.protocols.pods import form_pods

_SHORTEST_TYPED = 8  # at the prompt, where the study is on the screen
_SHORTEST_FLAG = 32  # in a script, where the digest alone vouches for it

log = logging.getLogger("secure_fed")


def describe(plan: Plan, name: str, cards: Mapping[str, Card]) -> list[str]:
    data, aggregation = plan.data, plan.aggregation
    read = f"{data.kind} and their labels"
    if data.kind == "table":
        labels, columns = (", ".join(map(repr, n)) for n in (data.label_columns, data.columns))
        read = f"the label {labels}, and the columns {columns}"
    lines = [
        f"This study trains with {plan.method} for {plan.rounds} rounds. It reads {read}.",
        f"In a round, at most these leave {name}, each only inside a {aggregation.backend} sum of "
        f"{aggregation.threshold} or more sites:",
    ]
    for step in plan.steps:
        lines.append(f"  {step.name:<11} {step.meaning} ({step.size:,} values)")
    if plan.has_groups:
        pod = next(pod for pod in form_pods(list(plan.sites)) if name in pod)
        few = "two of " if len(plan.sites) == 3 else ""
        lines.append(f"But a group's sum can cover as few as {few}these sites: {', '.join(pod)}.")
    lines += plan.backend().caveats
    lines += [f"It runs your installed {own!r} as {key}." for key, own in plan.plugins.items()]
    if plan.method not in BUILT_IN:
        lines.append(
            f"The method {plan.method} is code from outside secure-fed, and reads your rows."
        )
    lines += [
        f"No site outweighs another by more than {aggregation.max_weight_ratio:g} times.",
        f"The whole run costs this site ε = {plan.epsilon_of(name):g}, δ = "
        f"{plan.privacy.delta:g} for each {plan.unit}. It is charged on approval, with no refund."
        if plan.private
        else "There is no differential privacy: the sums and the model can still leak rows.",
        *_shared_noise(plan, name),
        "The parties, whose fingerprints you should confirm with their owners:",
        *(f"  {card.fingerprint}  {party}" for party, card in cards.items()),
        f"Study digest: {plan.digest.hex()}",
    ]
    return lines


def _shared_noise(plan: Plan, name: str) -> list[str]:
    if not plan.shares_noise:
        return []
    return [
        f"The noise is shared: that ε holds while at most {plan.privacy.colluders} of the other "
        f"sites collude. If they all do, it is {plan_privacy(plan, name).epsilon_alone:.3g}."
    ]


def approve(
    plan: Plan, name: str, cards: Mapping[str, Card], given: str | None, *, as_log: bool
) -> None:
    digest, lines = plan.digest.hex(), describe(plan, name, cards)
    if as_log:
        log.info("approval is needed", extra={"event": "study", "terms": lines})
    else:
        print(*lines, sep="\n", flush=True)
    shortest = _SHORTEST_FLAG
    if given is None:
        if not sys.stdin.isatty():
            raise InputError("the study needs your approval; read it, then add --approve DIGEST")
        shortest = _SHORTEST_TYPED
        print(
            f"To approve one run, type the digest's first {shortest} characters: ",
            end="",
            flush=True,
        )
        given = sys.stdin.readline()
    given = given.strip().lower()
    if len(given) < shortest or not digest.startswith(given):
        raise InputError(
            f"the approval does not match this study's digest, {digest}; if the study has changed, "
            f"read it again, and give at least {shortest} characters"
        )
