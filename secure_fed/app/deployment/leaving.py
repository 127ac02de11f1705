"""`secure-fed withdraw` takes a site out of its run for good."""

from pathlib import Path

from secure_fed.app.deployment.addresses import route_of
from secure_fed.app.status.reading import read_run
from secure_fed.clients.withdrawal import WITHDRAWAL_FILE, Leaving
from secure_fed.errors import InputError
from secure_fed.storage import MODEL_FILE
from secure_fed.study import roster
from secure_fed.study.identities import load_identity
from secure_fed.study.live import read_live
from secure_fed.upgrade.run_state import refuse_to_continue


def withdraw_site(
    folder: Path, home: Path, reason: str | None, coordinator: str | None, proxy: str | None
) -> list[str]:
    """Withdraw the site, and return the lines to print. It dials its last address by default."""
    (binding, plan), identity = read_run(folder), load_identity(home)
    if binding.party not in plan.sites:
        raise InputError(f"{folder} is not a site's run; give the --out of `secure-fed site`")
    if binding.party != identity.card.name:
        raise InputError(f"{folder} is {binding.party}'s run; give that site's --identity")
    roster.check_pinned(identity, roster.pinned_cards(plan.pins))
    refuse_to_continue(binding.study, folder)
    if (folder / MODEL_FILE).exists():
        raise InputError(f"the run in {folder} is over, so there is nothing to withdraw from")
    last = read_live(folder)
    if coordinator is None:
        coordinator, proxy = last.coordinator, proxy or last.proxy
    route = route_of(coordinator, proxy) if coordinator else None
    Leaving(folder, home, identity, plan).withdraw(reason, route)
    spent = " Its ε is not refunded." if plan.private else ""
    return [
        f"{binding.party} has withdrawn, and the coordinator has recorded it.",
        f"This site's record is {folder / WITHDRAWAL_FILE}, and the last entry of its ledger.",
        f"What it sent before stays in the sums and in the model.{spent}",
    ]
