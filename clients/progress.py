"""Where a site stands in its run: its state's notes. They need no torch."""

from pathlib import Path

from msgspec import Struct

from secure_fed.data.fingerprint import Fingerprint
from secure_fed.protocols.messages import HistoryLink, Position
from secure_fed.storage import read_notes
from secure_fed.upgrade.run_state import upgraded_site_state

FORMAT = 2
STATE_FILE = "state.safetensors"


class SiteProgress(Struct):
    """`SiteState` says what each attribute is."""

    format: int
    position: Position
    ended: bool
    links: tuple[HistoryLink, ...] = ()
    draft_broadcast: bytes | None = None
    refusals: int = 0
    signed_model: bytes | None = None
    data: Fingerprint | None = None
    ledger_entries: int = 0


def read_site_progress(folder: Path) -> SiteProgress:
    """That of a site that has not begun, if the folder has no state."""
    if not (folder / STATE_FILE).exists():
        return SiteProgress(FORMAT, Position(0, 0), ended=False)
    return read_notes(folder / STATE_FILE, FORMAT, SiteProgress, upgraded_site_state)
