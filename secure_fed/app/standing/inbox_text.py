"""Show a node's inbox and its log on a terminal."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from secure_fed.app.options import print_json
from secure_fed.clients.node.comparison import StudyComparison, compare, near_repeats
from secure_fed.clients.node.inbox import Inbox
from secure_fed.clients.node.items import ACTIVE, Item
from secure_fed.consortium.members import Change, Consortium
from secure_fed.consortium.proposals import SHORT
from secure_fed.consortium.studies import PLAN_TEXT
from secure_fed.plan.results import Section, Table
from secure_fed.protocols.identity import Card
from secure_fed.reports.document import Block, Bullets, as_lines
from secure_fed.text import printable, sentence

_MOST_DIFFERENCES = 40


def moment(seconds: float) -> str:
    """Return a Unix time in words, in UTC."""
    time = datetime.fromtimestamp(seconds, UTC)
    return f"{time.day} {time:%b %Y, %H:%M} UTC"


def cost_of(item: Item) -> str:
    """Say what a study would spend."""
    if item.outline is None:
        return ""
    return f"ε = {item.outline.epsilon:g}" if item.outline.epsilon else "no DP"


def change_in_words(change: Change, consortium: Consortium) -> Iterator[str]:
    """Yield paragraphs that say what a change to the consortium means, and what to check."""
    if change.action == "remove":
        yield f"{change.name} could no longer connect, propose a study or take part in one."
        return
    card = Card.from_pin(change.card)
    yield f"The new card has the fingerprint {card.fingerprint}, until {card.expires:%Y-%m-%d}."
    if change.action == "replace" and change.base == consortium.digest:
        yield f"It replaces the card {consortium.cards[change.name].fingerprint}."
    yield (
        f"Confirm this fingerprint with {change.name} itself, by telephone for example. Do not "
        "take the coordinator's word for it."
    )
    if change.role == "site":
        yield (
            "A site that the coordinator had made up could subtract its own part from each sum, "
            "which would expose the parts of the real sites."
        )
    elif change.role == "analyst":
        yield "An analyst can propose studies, and gets their results. Each still needs approval."


def print_list(inbox: Inbox, *, everything: bool, as_json: bool) -> None:
    """Print the open proposals, or all of them, oldest first."""
    items = [item for item in reversed(inbox.store.latest()) if everything or item.state in ACTIVE]
    if as_json:
        print_json([_facts(inbox, item) for item in items])
        return
    if not items:
        print("Nothing is waiting or running. To list earlier proposals, add --all.")
    for item in items:
        print(printable(f"{item.short}  {item.state:<11} {item.title}"))
        facts = [f"from {item.author}" * bool(item.author), item.dataset, cost_of(item)]
        if item.state == "waiting" and item.check:
            facts.append("the data fits" if item.check.fits else "THE DATA DOES NOT FIT")
        if item.state in ACTIVE and (repeats := near_repeats(inbox, item)):
            facts.append(f"NEARLY REPEATS {', '.join(each.other.short for each in repeats[:3])}")
        for line in filter(None, (", ".join(filter(None, facts)), item.note)):
            print(printable(f"{'':{SHORT}}  {line}"))


def print_item(inbox: Inbox, item: Item, *, as_json: bool) -> None:
    """Print one proposal: its state, the data check, its differences, and its plan in words."""
    found = compare(inbox, item)
    if as_json:
        closest = {"closest": found.closest and found.closest.id}
        differences = {"differences": [each._asdict() for each in found.differences]}
        print_json(_facts(inbox, item) | closest | differences)
        return
    print(*as_lines(list(_document(inbox, item, found))), sep="\n")
    if item.outline and (plan := inbox.keys.folder_of(item.id) / PLAN_TEXT).exists():
        print(f"\n{plan.read_text(encoding='utf-8')}\n\nStudy digest: {item.digest}")


def print_log(inbox: Inbox, typed: str | None, *, as_json: bool) -> None:
    """Verify the whole log, and print it or one proposal's entries."""
    entries, wanted = list(inbox.journal.verified(inbox.consortium)), (typed or "").lower()
    shown = [entry for entry in entries if entry.proposal.startswith(wanted)]
    if as_json:
        print_json(shown)
        return
    for entry in shown:
        what = f"{entry.proposal[:SHORT]:<{SHORT}}  {entry.event} by {entry.by}"
        print(printable(f"{moment(entry.time)}  {what}{': ' * bool(entry.text)}{entry.text}"))
    print(f"All {len(entries):,} entries verify, as signed by {inbox.name}.")


def _facts(inbox: Inbox, item: Item) -> dict[str, Any]:
    names = "id", "state", "title", "author", "dataset", "digest", "sites", "answers", "note"
    return {name: getattr(item, name) for name in names} | {
        "method": item.outline and item.outline.method,
        "epsilon": item.outline and item.outline.epsilon,
        "decided_by": item.decided_by or None,
        "data_fits": item.check and item.check.fits,
        "near_repeats": [each.other.id for each in near_repeats(inbox, item)],
        "run": str(inbox.run_folder(item)) if item.began else None,
    }


def _document(inbox: Inbox, item: Item, found: StudyComparison) -> Iterator[Block]:
    lines = [f"It is {item.state}. It came on {moment(item.received)}."]
    lines += [f"Its author is {item.author}."] * bool(item.author)
    lines += [f"It reads the data set {item.dataset}."] * bool(item.dataset)
    lines += [f"The last decision was made by {item.decided_by}."] * bool(item.decided_by)
    lines += [f"{sentence(item.note)}."] * bool(item.note)
    lines += [f"Its run is in {inbox.run_folder(item)}."] * bool(item.began)
    yield Section(f"Proposal {item.short}", [" ".join(lines)])
    if item.change:
        words = [] if item.state == "refused" else change_in_words(item.change, inbox.consortium)
        yield Section(item.title, list(words))
    if found.near_repeats:
        yield Section("Warning: it nearly repeats an exact analysis")
        yield Bullets([f"{each.other.short}: {each.risk}" for each in found.near_repeats[:10]])
    if item.check:
        verdict = "fits" if item.check.fits else "does not fit"
        yield Section(f"This site's data {verdict} (this stays at the site)")
        yield Bullets([f"{'Look into this: ' * high}{line}" for line, high in item.check.lines])
    elif item.outline and item.state == "waiting":
        yield Section("This site's data has not been checked yet")
    if found.closest:
        yield Section(f"How it differs from {found.closest.short}, the closest earlier study")
        rows = found.differences[:_MOST_DIFFERENCES]
        yield Table(("Key", "Before", "Now"), rows) if rows else "No setting differs."
        if more := len(found.differences) - len(rows):
            yield f"{more:,} more keys differ."
