"""What a site must not forget when it restarts. Secrets of a sum are never part of it."""

from pathlib import Path

import msgspec

from secure_fed.clients.progress import FORMAT, STATE_FILE, SiteProgress, read_site_progress
from secure_fed.learning.tensor_files import in_group, pack, read_tensors
from secure_fed.storage import write_bytes


class SiteState:
    def __init__(self, folder: Path) -> None:
        self.path = folder / STATE_FILE
        notes = read_site_progress(folder)
        tensors = read_tensors(self.path, FORMAT)[0] if self.path.exists() else {}
        self.position = notes.position  # the last step begun; none up to it is ever begun again
        self.ended = notes.ended  # this site refused to open a total, and takes no further part
        self.links = notes.links  # the history that it has accepted
        self.memory = in_group(tensors, "memory/")  # the method's own, as `links` leave it
        # The memory as the step at `position` left it, and the digest of that step's broadcast.
        self.draft, self.draft_broadcast = in_group(tensors, "draft/"), notes.draft_broadcast
        self.refusals = notes.refusals  # steps that it sat out after it had read its rows
        self.signed_model = notes.signed_model  # the digest of the one final model that it signed
        self.data = notes.data
        self.ledger_entries = notes.ledger_entries  # at the least

    def erase(self) -> None:
        """Forget all that came from the rows. No step follows."""
        self.memory, self.draft, self.draft_broadcast, self.data = {}, {}, None, None

    def save(self) -> None:
        tensors = {f"memory/{name}": value for name, value in self.memory.items()}
        tensors |= {f"draft/{name}": value for name, value in self.draft.items()}
        notes = SiteProgress(
            FORMAT, *(getattr(self, name) for name in SiteProgress.__struct_fields__[1:])
        )
        write_bytes(self.path, pack(tensors, msgspec.to_builtins(notes)), mode=0o600)
