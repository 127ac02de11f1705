"""Check that a study can be deployed: each party has a pinned card, and the sums are protected."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

from secure_fed.errors import InputError, Problems
from secure_fed.plan.plan import Plan
from secure_fed.protocols.backends import DEFAULT
from secure_fed.protocols.identity import Card, Identity
from secure_fed.protocols.wire import RunContext
from secure_fed.study.keys.settings import Deployment
from secure_fed.transport.rpc.frames import Deadlines


def pinned_cards(pins: Mapping[str, str | None]) -> dict[str, Card]:
    problems, cards = Problems(), {}
    if unpinned := [name for name, pin in pins.items() if pin is None]:
        problems.add(f"the study pins no card for {', '.join(unpinned)}; run `secure-fed enroll`")
    for name, pin in pins.items():
        try:
            if pin is not None:
                cards[name] = Card.from_pin(pin)
        except ValueError:
            problems.add(f"the study's card for {name} is damaged; enrol it again with --replace")
    for name, card in cards.items():
        if card.name != name:
            problems.add(f"the study pins {card.name!r}'s card for {name}; enrol the right one")
    for problem in card_problems(cards, cards.keys()):
        problems.add(problem)
    problems.raise_any()
    return cards


def card_problems(cards: Mapping[str, Card], among: Collection[str]) -> Iterator[str]:
    """Yield each way in which a card of `among` could lock out or impersonate another party."""
    owners: dict[tuple[str, bytes], list[str]] = defaultdict(list)
    for name, card in cards.items():
        if card.is_standard():
            for part in card.unique_parts().items():
                owners[part].append(name)
        elif name in among:
            yield (
                f"{name}'s card was not made by `secure-fed identity`, and could lock other "
                f"parties out; have {name} make a new identity, and enrol its card"
            )
    shared: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for (what, _), names in owners.items():
        if len(names) > 1 and any(name in among for name in names):
            shared[tuple(names)].append(what)
    for parties, parts in shared.items():
        yield (
            f"the cards of {' and '.join(parties)} have the same {' and '.join(parts)}, so one was "
            "copied from another; ask their owners why, and enrol a new identity with --replace"
        )


def check_pinned(identity: Identity, cards: Mapping[str, Card]) -> None:
    own = identity.card
    if own.name not in cards:
        raise InputError(f"the study has no party {own.name!r}; check the study and --identity")
    if cards[own.name].der != own.der:
        raise InputError(
            f"the study pins {cards[own.name].fingerprint} for {own.name}, but this identity is "
            f"{own.fingerprint}; have this card enrolled, or give the enrolled --identity"
        )


def check_current(*cards: Card) -> None:
    stale = [
        f"{card.name}'s card is valid from {card.certificate.not_valid_before_utc:%Y-%m-%d} and "
        f"expires on {card.expires:%Y-%m-%d}; check the clock, or make and enrol a new identity"
        for card in cards
        if not card.is_current()
    ]
    if stale:
        raise InputError(*stale)


def check_deployable(plan: Plan) -> None:
    problems = Problems()
    if not (backend := plan.backend()).protects:
        problems.add(
            f"aggregation.backend is {backend.name}, which shows each site's update; use {DEFAULT}"
        )
    if plan.data.is_unreviewed:
        problems.add(
            "data.reviewed is false, so the study's ranges, categories or scales may reveal data; "
            "have them checked, and then set it to true"
        )
    problems.raise_any()


def run_context(study_digest: str, run: str, cards: Mapping[str, Card]) -> RunContext:
    keys = {name: card.signing_key for name, card in cards.items()}
    return RunContext(bytes.fromhex(study_digest), run, keys)


def deadlines(given: Deployment) -> Deadlines:
    return Deadlines(
        join=given.join_seconds,
        training=given.training_seconds,
        phase=given.phase_seconds,
        reconnect=given.reconnect_seconds,
        keepalive=given.keepalive_seconds,
    )
