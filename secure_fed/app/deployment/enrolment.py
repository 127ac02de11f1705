"""`secure-fed enroll` pins cards and any start model in a study file, and keeps its comments."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from unicodedata import normalize

import tomlkit

from secure_fed.errors import InputError, Problems
from secure_fed.plan.start import check_fit, start_file
from secure_fed.protocols.identity import Card
from secure_fed.protocols.messages import COORDINATOR
from secure_fed.storage import write_bytes
from secure_fed.study import roster
from secure_fed.study.identities import load_card
from secure_fed.study.keys.draft import lookup
from secure_fed.study.keys.settings import Settings
from secure_fed.study.start import pin_of
from secure_fed.study.study import Study
from secure_fed.study.toml_file import read_toml
from secure_fed.upgrade.studies import upgrade_study


def enrol(study: Path, cards: Sequence[Path], *, replace: bool) -> list[str]:
    """Pin the cards in the study file, and return the lines to print."""
    # A pin that is to be replaced must not stop the study from loading.
    start = lookup(read_toml(study, "study"), "model", "start_from")
    is_repinned = replace and isinstance(start, str) and (study.parent / start).exists()
    loaded = Study.load(study, {"model.start": None} if is_repinned else {})
    settings, problems, lines = loaded.compiled.settings, Problems(), []
    pins = settings.pins
    document: Any = tomlkit.parse(study.read_text(encoding="utf-8-sig"))
    upgrade_study(document)
    trains = loaded.compiled.method.policy_key == "training_without_dp"
    if trains and "epsilon" not in document.get("privacy", {}):
        problems.add(
            f"{study} trains a model, and does not state privacy.epsilon; see what each ε costs "
            f"with `secure-fed sweep {study} --out sweep`, and write your choice under [privacy]. "
            "epsilon = inf means no differential privacy, which each site's policy must allow"
        )
    given: set[str] = set()
    for path in cards:
        with problems.gather():
            card = load_card(path)
            roster.check_current(card)
            if card.name not in pins:
                problems.add(
                    f"{path} is the card of {card.name!r}, and {study} has no such site; "
                    "add a section for it under [sites], with its rows"
                )
            elif pins[card.name] not in (None, card.pin) and not replace:
                problems.add(
                    f"{study} pins another card for {card.name}; add --replace to change it"
                )
            else:
                if card.name == COORDINATOR:
                    document.setdefault(COORDINATOR, tomlkit.table())["card"] = card.pin
                else:
                    written = {normalize("NFC", name): name for name in document["sites"]}
                    document["sites"][written[card.name]]["card"] = card.pin
                pins[card.name] = card.pin
                given.add(card.name)
                lines.append(f"Pinned {card.fingerprint}  {card.name}")
    # Faults among the other pins do not count, so that they can be replaced one at a time.
    for problem in roster.card_problems(_readable(pins), given):
        problems.add(problem)
    if given:
        lines.append(
            "Confirm each fingerprint with its owner, over a channel other than the card's."
        )
    with problems.gather():
        lines += _pin_start(settings, document, replace=replace)
    problems.raise_any()
    write_bytes(study, tomlkit.dumps(document).encode())
    if unpinned := [name for name, pin in pins.items() if pin is None]:
        return [*lines, f"Still to enrol: {', '.join(unpinned)}"]
    return [*lines, f"Study digest: {Study.load(study).digest}"]


def _pin_start(settings: Settings, document: Any, *, replace: bool) -> list[str]:
    """Pin the start model, so that a site can compute the study's digest without a copy of it."""
    given, pinned = settings.model.start_from, settings.model.start
    if given is None or pinned is None or not given.exists():
        return []
    pin = pin_of(path := start_file(given))
    if "start" in document["model"] and not replace:
        if pin["sha256"] == pinned.sha256:
            return []
        raise InputError(f"model.start pins another model than {path}; add --replace to change it")
    check_fit(path, settings.data, settings.model)
    keys = tomlkit.inline_table()
    keys.update(pin)
    document["model"]["start"] = keys
    return [f"Pinned the start model, SHA-256 {pin['sha256']}"]


def _readable(pins: Mapping[str, str | None]) -> dict[str, Card]:
    cards = {}
    for name, pin in pins.items():
        with suppress(ValueError):
            cards[name] = Card.from_pin(pin or "")
    return cards
