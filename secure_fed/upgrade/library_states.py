"""Read what an aggregation `Client` saved, under this wire version or an earlier one."""

import msgspec

from secure_fed.protocols.messages import Phase
from secure_fed.protocols.site_driver import SavedSecrets

# What wire version 2 called the phases.
_PHASES = dict(zip(("keys", "shares", "upload", "survivors", "open"), Phase, strict=True))


def saved_secrets(state: bytes) -> SavedSecrets:
    """Decode a state that has been decrypted, and give its phases today's names."""
    saved = msgspec.msgpack.decode(state)
    sum_ = saved["sum"]
    while sum_ is not None:
        sum_["expected"] = _PHASES.get(sum_["expected"], sum_["expected"])
        sum_ = sum_["next"]
    return msgspec.convert(saved, SavedSecrets)
