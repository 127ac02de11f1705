"""Show a site's operator what a study will take, and get their approval of its digest."""

import logging
import sys
from collections.abc import Mapping

from secure_fed.errors import InputError
from secure_fed.protocols.identity import Card
from secure_fed.protocols.pods import form_pods
from secure_fed.schedule import steps_of
from secure_fed.schema.settings import Settings

_SHORTEST_TYPED = 8  # at the prompt, where the study is on the screen
_SHORTEST_FLAG = 32  # in a script, where the digest alone vouches for it

log = logging.getLogger("secure_fed")


def describe(settings: Settings, name: str, cards: Mapping[str, Card]) -> list[str]:
    data, aggregation = settings.data, settings.aggregation
    read = f"{data.kind} and their labels"
    if data.kind == "table":
        read = f"the label {data.label!r}, and the columns {', '.join(map(repr, data.columns))}"
    lines = [
        f"This study trains with {settings.method} for {settings.rounds} rounds. It reads {read}.",
        f"In a round, at most these leave {name}, each only inside a {aggregation.backend} sum of "
        f"{aggregation.threshold} or more sites:",
    ]
    for step in steps_of(settings):
        values = sum(segment.size for segment in step.by_group or step.segments)
        lines.append(f"  {step.name:<11} {step.meaning} ({values:,} values)")
    if any(step.by_group for step in steps_of(settings)):
        pod = next(pod for pod in form_pods(list(settings.sites)) if name in pod)
        few = "two of " if len(settings.sites) == 3 else ""
        lines.append(f"But a group's sum can cover as few as {few}these sites: {', '.join(pod)}.")
    if aggregation.backend == "ckks":
        lines.append(
            "The sites share the key: one that colludes with the coordinator can read ours."
        )
    lines += [f"It runs your installed {own!r} as {key}." for key, own in settings.plugins.items()]
    lines += [
        f"No site outweighs another by more than {aggregation.max_weight_ratio:g} times.",
        f"The whole run costs this site ε = {settings.epsilon_of(name):g}, δ = "
        f"{settings.privacy.delta:g} for each row. It is charged on approval, with no refund."
        if settings.private
        else "There is no differential privacy: the sums and the model can still leak rows.",
        "The parties, whose fingerprints you should confirm with their owners:",
        *(f"  {card.fingerprint}  {party}" for party, card in cards.items()),
        f"Study digest: {settings.digest().hex()}",
    ]
    return lines


def approve(
    settings: Settings, name: str, cards: Mapping[str, Card], given: str | None, *, as_log: bool
) -> None:
    digest, lines = settings.digest().hex(), describe(settings, name, cards)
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
